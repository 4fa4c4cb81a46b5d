# Names that the manual has offered since the release, in the notation of python.yaml.
xsp.api.fused:
  - Fused(operator, run, unsupported_reason=...)
  - Table
  - chained(*tables)
xsp.api.kernels:Kernels:
  - (ops, table=None, /)
  - add_rms_norm(self, x_TC, branch_TC, weight_C, eps, centred)
  - qk_norm_rotary(self, qkv_TC, norms, cos_T1D, sin_T1D, spec)
xsp.api.ops:Ops:
  - copy_into(self, target, source)
  - matmul_into(self, target, a, b, *, transpose_a=False, transpose_b=False, alpha=1.0, add=False)
xsp.api.transport:Communicator:
  - send_recv(self, x, send, receive)
xsp:
  - fit(config, *overrides, callbacks=())
  - Callback
  - Trainer(config, *overrides)
xsp.objectives:
  - Field(default=None, width=None, aliases=(), per='any')
  - HeadOutputs
  - LossTerms(loss, scope, metrics=...)
  - Objective
  - Scope
  - StepCounts
