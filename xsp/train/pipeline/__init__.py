"""Pipeline parallelism: the schedules, their simulator, and the code that runs them."""
