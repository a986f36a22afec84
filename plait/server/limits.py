"""The most that one request may ask for. docs/api.md states these."""

BODY_BYTES = 32 * 2**20
CHOICES = 128  # n
SEQUENCES = 2048  # prompts in a batch, times n
PROMPT_TOKENS = 2**23  # over all of those sequences; see `Frontend.choices` for what else counts
EMBEDS_BYTES = 2**28  # the float32 prompt embeddings of all those sequences
EMBEDDED_VALUES = 2**25  # tokens times the model's width, in unpooled embeddings
STOP_STRINGS = 64
STOP_LENGTH = 1024
STOP_TOKEN_IDS = 256
LOGIT_BIASES = 4096
TOP_LOGPROBS = 20
TOOLS = 512
GRAMMAR_CHARACTERS = 2**20  # a schema, a regex, a grammar, or the schemas of all tools
GRAMMAR_SECONDS = 30  # to compile
CACHE_SALT_LENGTH = 1024
TOKENIZED = 2**21  # tokens that /tokenize, /detokenize and count_tokens handle, whatever the context length
