"""Sizes that the API, the scheduler and the kernels must agree on."""

PAGE = 64
"""Tokens in a KV page and in a scan chunk. Both lie on the same grid of absolute positions."""

FOLD = 16
"""Decode folds a tail into its checkpoint at multiples of this position."""

MAX_SNAPSHOTS = 4
"""Snapshots that one sequence may take in one step."""

MAX_SPECULATIVE_TOKENS = 8
"""Drafts per step that a tail has room for."""

DRAFT_COUNTS = (0, 1, 2, 3, 5, 7)
"""The numbers of drafts that the engine chooses among. Each costs CUDA graphs, so they are few."""

MOST_DRAFTING_ROWS = 1024
"""The rows up to which the engine may choose to fill a step of decodes with drafts."""

LOGITS_COPIES = 4
"""The pool leaves room for this many float32 tensors of a step's logits."""

DEFAULT_MAX_NUM_SEQS = {"cuda": 256, "cpu": 64}
"""Sequences that run at once on each kind of device, unless --max-num-seqs says otherwise."""

GRAMMAR_ROW_ITEMS = 2**14
GRAMMAR_STEP_ITEMS = 2**18
"""The items that a grammar's parser may hold at one point, and make for one token.

Both leave room to spare for the widest schema that the API lets through (`limits.NEXT_KEYS`).
"""
