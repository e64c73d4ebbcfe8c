"""The real language model that the tests marked `model` download."""

LANGUAGE_MODEL = "openai-community/gpt2"
KV_BYTES_A_TOKEN = 12 * 2 * 768 * 4  # Its layers, a key and a value, their width, float32.
KV_CACHE_BYTES = 256 * KV_BYTES_A_TOKEN  # mlx-lm makes room for 256 tokens at a time.
