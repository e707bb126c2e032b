"""LLaMA-Factory's YAML file, as its version 0.9.5 reads it."""

from ft.errors import UserError
from ft.recipes.methods import ANSWERS, METHODS, PAIRS, SCORING_METHOD
from ft.tools.convert import training
from ft.tools.convert.adapter import put_adapter, put_start, put_targets, turn_off_dropout
from ft.tools.convert.conversion import Conversion
from ft.tools.convert.llama_factory_data import put_data
from ft.tools.convert.methods import put_method_settings

_STAGES = {"pt": "sft", "rm": SCORING_METHOD.name}
_WITHOUT_REFERENCE = ("orpo", "simpo")
# What a file that does not train is for, by a key that it has, and the command for that here.
_OTHER_JOBS = {
    "export_dir": ("exporting a model", "`ft export RUN`"),
    "infer_backend": ("inference", "`ft chat`, `ft predict` or `ft serve`"),
    "task": ("a benchmark", "`ft eval RUN --tasks NAME`"),
    "do_predict": ("prediction", "`ft predict`"),
    "do_eval": ("evaluation", "`ft eval`"),
}
_ANY_LAYER = r".*\.\d+"


def convert_llama_factory(conversion: Conversion, asked: str | None) -> None:
    _refuse_other_jobs(conversion)
    stage = conversion.get("stage", str, "sft")
    _model(conversion)
    has_pairs = stage in METHODS and METHODS[stage].rows is PAIRS
    if has_pairs and (loss := conversion.get("pref_loss", str)) in _WITHOUT_REFERENCE:
        method = METHODS[training.put_method(conversion, loss, asked, "pref_loss")]
    else:
        method = METHODS[training.put_method(conversion, _STAGES.get(stage, stage), asked, "stage")]
    has_pictures = put_data(conversion, method, is_plain_text=stage == "pt")
    _weights(conversion)
    _pictures(conversion, is_used=has_pictures)
    if method.rows.sides and method.writes_text:
        turn_off_dropout(conversion)
    put_method_settings(conversion)
    rows = conversion.get("per_device_train_batch_size", int, 8) * conversion.get("gradient_accumulation_steps", int, 1)
    is_packed = conversion.flag("packing", default=stage == "pt") or conversion.flag("neat_packing")
    training.put_steps(conversion, rows, 3, is_packed=is_packed and method.rows is ANSWERS)
    training.put_schedule(conversion, 5e-5, "linear", 0)
    training.put_optimizer(conversion)
    conversion.put("train.shuffle", False if conversion.flag("disable_shuffling") else None)
    conversion.put("train.router_loss", conversion.first("train.router_loss", float) or None)
    training.put_supervision(conversion, evaluates=conversion.get("eval_strategy") not in (None, "no", False))
    training.put_trackers(conversion, conversion.names("report_to"))


def _refuse_other_jobs(conversion: Conversion) -> None:
    trains = conversion.get("do_train", bool)
    jobs = [job for key, job in _OTHER_JOBS.items() if conversion.draft.get(key)]
    if trains or (trains is None and conversion.draft.get("dataset") and not jobs):
        return
    job, command = jobs[0] if jobs else _OTHER_JOBS["infer_backend"]
    cause = f"this is LLaMA-Factory's file for {job}, and trains nothing"
    raise UserError(
        str(conversion.draft.root), cause, f"convert the file that has `do_train: true`; then use {command}"
    )


def _model(conversion: Conversion) -> None:
    conversion.put("model.name", conversion.path(conversion.get("model_name_or_path", str, "./FILL_IN")))
    conversion.copy("model.revision", str)
    conversion.put("model.trust_remote_code", conversion.flag("trust_remote_code") or None)
    is_bf16 = conversion.flag("bf16") | conversion.flag("pure_bf16")
    training.put_precision(conversion, is_bf16=is_bf16, is_fp16=conversion.flag("fp16"), otherwise="auto")
    for key in ("add_tokens", "add_special_tokens"):
        conversion.put(f"model.{key}", conversion.names(key) or None)


def _pictures(conversion: Conversion, *, is_used: bool) -> None:
    """Under LoRA, LLaMA-Factory never trains the projector."""
    if not is_used:
        return
    conversion.copy("model.max_image_pixels", int, 768 * 768)
    has_adapter = conversion.value("lora") is not False
    trains_tower = not conversion.flag("freeze_vision_tower", default=True)
    trains_projector = not (conversion.flag("freeze_multi_modal_projector", default=True) or has_adapter)
    conversion.put("train.vision", "all" if trains_tower else "projector" if trains_projector else "frozen")
    if trains_tower and (not trains_projector or conversion.value("train.only_layers")):
        conversion.lacks("freeze_vision_tower", "`train.vision: all` trains all of the tower, and the projector too")


def _weights(conversion: Conversion) -> None:
    kind = conversion.get("finetuning_type", str, "lora")
    if kind in ("full", "freeze"):
        conversion.put("lora", False)
        if conversion.get("adapter_name_or_path"):
            conversion.lacks("adapter_name_or_path", "merge that adapter into the model first")
    else:
        _adapter(conversion)
    if kind == "freeze":
        _freeze(conversion)
    elif kind not in ("full", "lora"):
        conversion.lacks("finetuning_type", "the adapter is LoRA")


def _freeze(conversion: Conversion) -> None:
    """A positive count means the last layers, and a negative one the first."""
    count = conversion.get("freeze_trainable_layers", int, 2)
    conversion.put("train.only_layers", list(range(-count, 0) if count > 0 else range(-count)))
    modules = conversion.names("freeze_trainable_modules") or ["all"]
    extra = conversion.names("freeze_extra_modules")
    if any("norm" in name for name in extra):
        conversion.lacks("freeze_extra_modules", "LLaMA-Factory trains every norm for that name, and ft the last one")
    whole_layers = [_ANY_LAYER] if extra else []
    conversion.put("train.only_modules", (whole_layers if "all" in modules else modules) + extra or None)


def _adapter(conversion: Conversion) -> None:
    if (bits := conversion.get("quantization_bit", int)) not in (None, 4, 8):
        conversion.lacks("quantization_bit", "the base has 4 bits")
    conversion.put("model.quantize", bits and ("8bit" if bits == 8 else "4bit"))
    put_adapter(conversion, 8, 2 * conversion.get("lora_rank", int, 8), 0)
    targets = conversion.names("lora_target") or ["all"]
    put_targets(conversion, [] if targets == ["all"] else targets, adds_linear=targets == ["all"])
    has_new_tokens = conversion.value("model.add_tokens") or conversion.value("model.add_special_tokens")
    if (has_new_tokens or conversion.flag("resize_vocab")) and not conversion.value("lora.modules_to_save"):
        conversion.put("lora.modules_to_save", ["embed_tokens", "lm_head"], "LLaMA-Factory trains resized ones whole")
    if adapters := conversion.names("adapter_name_or_path"):
        _start_from(conversion, adapters)


def _start_from(conversion: Conversion, adapters: list[str]) -> None:
    is_new = conversion.flag("create_new_adapter")
    if len(adapters) > 1 or is_new:
        conversion.lacks("adapter_name_or_path", "ft goes on with one adapter: merge those under it into the model")
    if is_new:
        return
    put_start(conversion, adapters[-1])
    if (method := METHODS[conversion.value("method")]).rows.sides and method.writes_text:
        conversion.leave_open("LLaMA-Factory's reference is the base alone", "ft's has the adapter that it starts from")
