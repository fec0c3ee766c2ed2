"""The fields that the general rules get wrong, by the type of a model or of a part."""

from typing import Any

from zoo.sizes import HEAD, HEADS, IMAGE, WIDTH

_MERGED = 4 * WIDTH  # four patches side by side
_ALTERNATING = ["sliding_attention", "full_attention"]
_HYBRID = ["linear_attention", "full_attention"]
_ROPE = {"rope_type": "default", "rope_theta": 100.0}
_THREE_AXES = {"rope_parameters": {"mrope_section": [3, 3, 2]}}
_POOLED = {"pooling_kernel_size": 2}
_OMNI = {"vision_start_token_id": 30, "text_config": _THREE_AXES}
_IMAGE_CODES = {"<image>": 30} | {f"IMGIMG{chr(65 + i // 10)}{chr(65 + i % 10)}Z": 10 + i for i in range(16)}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": HEAD}

EXCEPTIONS: dict[str, dict[str, Any]] = {
    "aria": {"projector_patch_to_query_dict": {16: 4}},
    "bamba": {"attn_layer_indices": [1]},
    "blip-2": {"image_token_index": 30},
    "blt": {"encoder_hash_byte_group_vocab": 32, "use_cache": False},
    "chameleon": {
        "vocabulary_map": _IMAGE_CODES,
        "image_token_id": 30,
        "vq_config": {"channel_multiplier": [1, 1, 1], "num_embeddings": 16},
    },
    "cohere_compass_text": {
        "layer_types": _ALTERNATING,
        "rope_parameters": dict.fromkeys(_ALTERNATING, _ROPE | {"mrope_section": [3, 3, 2]}),
    },
    "dbrx": {"attn_config": {"rope_theta": 100.0}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, WIDTH]},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "o_groups": 2,
        "index_topk": 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "initializer_range": 1.0}
    | {"num_hidden_layers": 3, "layer_types": [*_ALTERNATING, "full_attention"]},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": HEAD + HEAD // 2},
    "dots3_note_vision_encoder": {"adapter_in_dim": WIDTH},
    "ernie4_5_vl_moe_text": _THREE_AXES | {"moe_intermediate_size": [32, 32]},
    "esmc": {"num_key_value_heads": HEADS},
    "florence_vision": {"embed_dim": [16, 16, 32, WIDTH], "num_heads": [1, 1, 2, 4], "num_groups": [1, 1, 2, 4]}
    | {"depths": [1, 1, 1, 1], "window_size": 2},
    # Its large models have experts and take values from keys; its small ones share keys between layers.
    "gemma4": {
        "text_config": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
        | {"num_hidden_layers": 2, "layer_types": _ALTERNATING, "num_kv_shared_layers": 0}
    },
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": 2 * _ALTERNATING, "num_kv_shared_layers": 2},
    "gemma4_unified_vision": _POOLED,
    "gemma4_vision": _POOLED,
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 6},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_vl_text": _THREE_AXES,
    "hy_v4_vl": {"text_config": {"rope_parameters": {"mrope_section": [2, 1, 1]}}},
    "instructblip": {"image_token_index": 30},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "num_hidden_layers": 2, "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": _MERGED},
    "luke": {"entity_vocab_size": 8},
    "mamba2": {"num_heads": 2 * WIDTH // HEAD},
    "mistral4": {"qk_nope_head_dim": HEAD // 2},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "mllama_vision_model": {"vision_output_dim": 2 * WIDTH, "num_global_layers": 1},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "muse_glimmer": {"out_hidden_size": _MERGED},
    "muse_spark": {"out_hidden_size": _MERGED, "audio_config": {"hidden_sizes": [8] * 4, "num_hidden_layers": 4}},
    "paddleocr_vl_text": _THREE_AXES,
    "qwen2_5_omni_thinker": _OMNI,
    "qwen3_omni_moe_thinker": _OMNI,
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 8, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "vipllava": {"vision_feature_layers": [-1, -2]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_hidden_size": 2 * WIDTH},
    "zaya": {"num_experts_per_tok": 1},
} | {name: {"image_grid_pinpoints": [[IMAGE, IMAGE]]} for name in ("llava_next", "llava_next_video", "llava_onevision")}
