"""A model's folder as xsp, transformers and safetensors read it."""

from safetensors.torch import load_file

from tests.support.reference import auto_class
from xsp.families import build_model
from xsp.hub.source import locate
from xsp.hub.weights.pretrained import PretrainedWeights


def opened(folder, **overrides):
    source = locate(str(folder))
    return PretrainedWeights(source, build_model(source.settings(overrides)))


def loaded(folder):
    model, loading = auto_class(locate(str(folder)).config).from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not any(loading.values())
    return model


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}
