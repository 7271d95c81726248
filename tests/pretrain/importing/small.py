from benchmarks.importing import BASE, write_release
from tests.support import FEATURE_WIDTH, VOCABULARY

CONFIG = BASE | {
    "hidden_size": 8,
    "num_attention_heads": 2,
    "num_hidden_layers": 3,
    "max_position_embeddings": 140,
    "v_hidden_size": 12,
    "v_num_attention_heads": 3,
    "v_intermediate_size": 14,
    "co_hidden_size": 10,
    "co_num_attention_heads": 5,
    "v_biattention_id": [0],
    "t_biattention_id": [2],
}


def write_small_release(folder, features=FEATURE_WIDTH):
    return write_release(folder, CONFIG, VOCABULARY, features)
