"""The host memory that `xsp plan` itself needs for a job of many ranks."""

from xsp.tools.dryrun import DryRun


def test_the_ranks_of_one_dp_index_share_one_copy_of_their_packs(job, plan, monkeypatch):
    tokens, run = {}, DryRun.run

    def recording(self, model, config, dtype, packs):
        tokens.setdefault(self.mesh.rank, packs[0].input_ids)
        return run(self, model, config, dtype, packs)

    monkeypatch.setattr(DryRun, "run", recording)
    assert plan(*job("llama", (16, 12), "data.seq_len=16", "parallel={dp: 2, sp: 2}"))["traffic"]["exact"]
    assert tokens[0] is tokens[1]
    assert tokens[2] is tokens[3]
    assert {len(tokens[0]), len(tokens[2])} == {16, 12}
