"""What becomes of the keys that are not translated: ft does not need them, or does not support them."""

import re
from fnmatch import fnmatchcase
from typing import Any

from ft.recipes.foreign_keys import KEYS
from ft.tools.convert.conversion import Conversion

NOT_NEEDED = {
    "ft chooses how to compute a step, and checks that against plain PyTorch": """
        attn_implementation flash_attention sdp_attention xformers_attention flex_attention eager_attention
        flash_attn* flex_attn_* fused_attn_kernel sdpa_varlen experts_implementation
        *liger* use_unsloth* unsloth_* lora_*_kernel use_kernels cut_cross_entropy chunked_cross_entropy*
        tiled_mlp* torch_compile* tf32 padding_free dpo_padding_free pad_to_* batch_flattening sample_packing_*
        eval_sample_packing eval_packing packing_strategy use_cache use_kv_cache *precompute_ref_* full_determinism
        average_tokens_across_devices upcast_* bf16_full_eval fp16_full_eval lora_fan_in_fan_out use_cpu
        use_scattermoe use_sonicmoe use_*_kernels autotune_* moe_bnb_fast moe_dequant_chunk_size
        gemma4_hybrid_attn_impl *_fusion moe_grouped_gemm moe_token_dispatcher_type
        flash_optimum resize_token_embeddings_to_32x""",
    "ft plans the memory": """
        *gradient_checkpointing* activation_checkpointing* selective_checkpointing use_reentrant_gc
        auto_find_batch_size low_cpu_mem_usage max_memory gpu_memory_limit device device_map torch_empty_cache_steps
        gc_*steps *eval_batch_size eval_accumulation_steps lora_on_cpu offload_folder bnb_4bit_quant_storage
        experimental_skip_move_to_device ple_cpu_offload recompute_*""",
    "ft takes the GPUs that it finds; see `engine.parallel`": """
        fsdp_* ddp* local_rank world_size *_parallel_size *_parallel_degree accelerator_config parallelism_config
        *ds3_gather_for_generation use_ray ray_* resources_per_worker context_parallel expert_parallel_*
        sequence_parallel heads_k_stride ring_attn_func deepcompile use_distributed_optimizer overlap_*""",
    "ft has a sampler of its own; `trl.use_vllm` asks for vLLM": "*use_vllm vllm trl.vllm_* vllm_* use_transformers_*",
    "ft reads and caches data by itself": """
        dataset_prepared_path dataset_processes dataset_num_proc dataset_keep_in_memory dataloader_num_workers
        dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers preprocessing_* overwrite_cache
        tokenized_path cache_dir remove_unused_columns *datasets.ds_type *datasets.trust_remote_code data_seed
        skip_prepare_dataset streaming_multipack_buffer_size buffer_size""",
    "ft tells that from the model": """
        model_type type_of_model tokenizer_type processor_type tokenizer_use_fast use_fast_tokenizer is_*_derived_model
        lora_task_type num_labels resize_vocab eot_tokens""",
    "`model.quantize` covers the experts": "quantize_moe_experts",
    "a data set with videos is refused": "video_*",
    "the other tool does not read it either": "eta_min adam_eps",
    "ft never pads with a token": "pad_token special_tokens.pad_token ignore_pad_token_for_loss",
    "ft logs every step, and `ft report` draws the curves": """
        logging_* log_* *log_completions *num_completions_to_print plot_loss disable_tqdm include_*tokens* include_tkps
        run_name print_param_status profiler_* debug strict""",
    "trackers take their settings from the environment": "wandb_* mlflow_* comet_* swanlab_* trackio_* *otel_* project",
    "the same command resumes a run, and `--overwrite` starts anew": """
        resume_from_checkpoint auto_resume_from_checkpoints overwrite_output_dir save_only_model save_safetensors
        save_first_step""",
    "ft always trains, and evaluates before the first step and after the last": "do_train do_eval eval_on_start",
    "`ft export --push` uploads a model": "push_to_hub hub_* hf_use_auth_token hf_hub_token",
    "`ft eval` and `ft predict` do that after the run": """
        do_predict predict_with_generate compute_accuracy eval_table_size eval_max_new_tokens eval_num_beams
        do_causal_lm_eval eval_causal_lm_metrics do_bench_eval generate_samples eval_on_each_dataset""",
    "a loss that is not finite stops the run": "loss_watchdog_*",
    "each completion is learned from once, so no ratio is clipped": "epsilon epsilon_high delta trl.epsilon*",
}
# With these values a key does what ft does anyway. So does any other that is empty or false.
_USUAL: dict[str, Any] = {
    **{"num_iterations": 1, "repetition_penalty": 1, "top_entropy_quantile": 1, "importance_sampling_level": "token"},
    **{"multi_objective_aggregation": "sum_then_normalize", "f_divergence_type": "reverse_kl"},
    **{"truncation_mode": "keep_start", "mix_strategy": "concat", "train_on_eos": "turn", "train_on_eot": "turn"},
    **{"bnb_4bit_quant_type": "nf4", "quantization_type": "nf4", "quantization_method": "bnb"},
    **{"double_quantization": True, "use_bnb_nested_quant": True, "metric_for_best_model": "eval_loss"},
    **{"disable_dropout": True, "use_bias_correction_kl": True, "pretrain_multipack_attn": True},
    **{"nf4_backend": "bitsandbytes", "ld_alpha": 1, "loraplus_lr_ratio": 1},
    **dict.fromkeys(("neftune_noise_alpha", "noisy_embedding_alpha", "label_smoothing_factor", "pref_ftx"), 0),
    **dict.fromkeys(("pref_bco_weight", "rpo_alpha", "center_rewards_coefficient", "cosine_constant_lr_ratio"), 0),
    **dict.fromkeys(("top_k", "min_p", "entropy_coef", "eval_delay", "skip"), 0),
}
_SAME_RESULT = ("evaluation_strategy", "evals_per_epoch", "saves_per_epoch")
_INSTEAD = {
    "evals_per_epoch": "give `train.eval_every` in steps",
    "saves_per_epoch": "give `train.save_every` in steps or minutes",
    "model_config": "ft takes the model's config as it is; `train.router_loss` adds the router's loss",
    "group_by_length": "the rows of a step are random, and cost no padding",
    "dataloader_drop_last": "an epoch's short last step is taken too",
}


def account_for_the_rest(conversion: Conversion) -> None:
    known = {name for names in KEYS.values() for name in names.of(conversion.tool)}
    for name, value in conversion.unaccounted():
        plain = re.sub(r"\.\d+", "", name)
        last = name.rpartition(".")[2]
        reasons = (why for why, keys in NOT_NEEDED.items() if any(fnmatchcase(plain, x) for x in keys.split()))
        if value is None or (last not in _USUAL and (value is False or value in ("", "no", "none", [], {}))):
            conversion.not_needed[name] = "it is off or empty"
        elif why := next(reasons, None):
            conversion.not_needed[name] = why
        elif value == _USUAL.get(last):
            conversion.not_needed[name] = "ft does the same"
        elif plain in known:
            conversion.not_needed[name] = "it has no effect with the file's other settings"
        else:
            conversion.lacks(name, _INSTEAD.get(name, ""), changes_learning=name not in _SAME_RESULT)
