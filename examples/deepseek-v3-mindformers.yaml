# MindFormers' PyNative format: pretraining a DeepSeek-V3 of 40 layers and 64 experts on 2,048 Ascend 910Bs.
#   xsp check examples/deepseek-v3-mindformers.yaml --target 910b
# The check warns that 2 micro-batches leave the 4 pipeline stages mostly idle. At the same global batch,
# train.micro_batch=1 parallel.pp_schedule=interleaved parallel.pp_chunks=5 cuts the bubble from 60% to 13%.
rank_size: 2048

parallelism:
  tensor_parallel: 4
  pipeline_parallel: 4
  pipeline_parallel_layers_per_stage: [0-9, 10-19, 20-29, 30-39]
  data_parallel_shard: 16   # the ZeRO-3 shard group, within dp 128
  sequence_parallel: false

recompute:
  mode: full
  full_recompute_layer: [0-39]

training:
  steps: 1000
  global_batch_size: 512
  local_batch_size: 2
  deterministic: true

optimizer: {type: AdamW, betas: [0.9, 0.95], weight_decay: 0.01}
lr_scheduler: {type: ConstantWarmUpLR, learning_rate: 1.0e-5, warmup_ratio: 0}
checkpoint: {save_path: runs/deepseek-v3-mindformers}

train_dataset:
  dataloader:
    type: BlendedMegatronDatasetDataLoader
    datasets_type: GPTDataset
    shuffle: true
    sizes: [512000, 0, 0]
    config:
      data_path: ["1", data/wiki_text_document]
      split: 1, 0, 0
      seq_length: 4096
      eod: 1
      pad: -1
      eod_mask_loss: false
      create_attention_mask: false
      reset_attention_mask: false
      create_compressed_eod_mask: false
      reset_position_ids: false

model:
  model_type: deepseek_v3
  architectures: DeepseekV3ForCausalLM
  compute_dtype: bfloat16
  vocab_size: 129280
  hidden_size: 7168
  intermediate_size: 18432
  num_hidden_layers: 40
  num_nextn_predict_layers: 0
  # Attention
  num_attention_heads: 128
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  qk_layernorm: true
  # Positions
  position_embedding_type: yarn
  max_position_embeddings: 163840
  scaling_factor: 40
  mscale: 1
  mscale_all_dim: 1
  # Experts
  first_k_dense_replace: 3
  moe_intermediate_size: 2048
  n_routed_experts: 64
  n_shared_experts: 1
  num_experts_per_tok: 8
  n_group: 8
  topk_group: 4
  routed_scaling_factor: 2.5
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 6.0e-4
  moe_router_enable_expert_bias: true
  moe_router_bias_update_rate: 1.0e-3
