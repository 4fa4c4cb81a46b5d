"""Load balancing: dealing a step's documents to ranks and micro-batches by their modelled cost."""
