"""The settings of the frozen backbones. Reading them needs no torch."""

from dataclasses import dataclass

from llarp.config.schema import Role, setting

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M"
OWN = "own"
"""As `policy.vision`: the tower of the VLM that `policy.language` names."""
FRAME = "{frame}"
TEXT = "{text}"
SKILL = "{skill}"
_TUNINGS = "frozen", "lora", "trained"


@dataclass(kw_only=True)
class PreprocessingSettings:
    preprocessing: str = setting(
        "library",
        "library: as the model's own tokenizer and image processor do it; legacy: as older policies had it",
        choices=("library", "legacy"),
    )


@dataclass(kw_only=True)
class LanguageSettings(PreprocessingSettings):
    language: str = setting(
        SMALL_MODEL, "a decoder-only model or a VLM: hub id, folder, PEFT folder, or random:SHAPE"
    )
    layers: int | None = setting(2, "how many of its first layers to use; null for all", least=1)
    step_layers: int | None = setting(
        None, "late entry: steps pass at most the last so many of those layers; null for all", least=1
    )
    int8_prefill: bool = setting(
        False, "the layers before those may multiply in 8 bits, where precision=auto finds that fastest"
    )
    int8_steps: bool = setting(False, "and so may the layers that steps pass, forwards and backwards")
    pretrained: str = setting(
        "all",
        "weights to keep (a second language model keeps its embeddings); the rest are random",
        choices=("all", "embeddings", "none"),
    )
    lora_rank: int = setting(0, "more than 0 also trains LoRA", least=0, most=1024)
    lora_alpha: float | None = setting(
        None, "its update is scaled by alpha / rank; null for twice the rank", least=0
    )
    lora_dropout: float = setting(0.0, "of its input, while learning and not while acting", least=0, most=0.9)
    lora_targets: list[str] | None = setting(
        None, "its layers, such as [q_proj,up_proj] or all-linear; null for the queries and values"
    )
    train_language: bool = setting(False, "train all of policy.language")
    core: str = setting("transformer", "what takes in the steps", choices=("transformer", "lstm"))
    prompt: str = setting("{instruction}", "text for the language model, around {instruction}", is_prose=True)
    preamble: str | None = setting(
        None,
        "text before every prompt, which is read once; {arguments} or {arguments of VERB} lists them",
        is_prose=True,
    )
    step_prompt: str | None = setting(
        None,
        "text of each step, around {frame} and its {text}; null for those alone, or a VLM's chat template",
        is_prose=True,
    )
    memory_steps: int = setting(
        1000,
        "most steps in the sequence, if the context holds them; it then keeps the last quarter",
        least=4,
        most=100_000,
    )
    cache_mb: int = setting(128, "bound on the instruction cache", least=0, role=Role.NONE)

    @property
    def trains_language(self) -> bool:
        """Whole, or by LoRA."""
        return self.train_language or self.lora_rank > 0

    def language_models(self) -> dict[str, str | None]:
        """The name of each, by its setting. A part that brings a model of its own adds it."""
        return {"language": self.language}

    def entry(self, depth: int) -> int:
        """The layer at which steps enter a model of `depth` layers."""
        return max(depth - (self.step_layers or depth), 0)


@dataclass(kw_only=True)
class VisionSettings(PreprocessingSettings):
    vision: str = setting(
        "timm/resnet18.a1_in1k:stage0",
        "vc1-base, vc1-large, hub id, folder, timm name, random:NAME or own; :stageN[+M] cuts a timm model",
    )
    vision_file: str | None = setting(None, "VC-1's checkpoint, if it is not to come from the hub")
    image_size: int = setting(160, "side of the camera's frames, in pixels", least=16, most=2048)
    patch_pixels: int = setting(
        8, "finer feature maps are pooled into patches of this side", least=1, most=2048
    )
    tune_vision: str = setting("frozen", "how the encoder learns", choices=_TUNINGS)
    tune_connector: str = setting("trained", "how a VLM's own connector learns", choices=_TUNINGS)
    vision_lora_rank: int = setting(8, "of LoRA on either of those", least=1, most=1024)
    random_connector: bool = setting(False, "a control: the VLM's connector starts with random weights")
    frame_cache_mb: int = setting(
        0, "keeps a frozen encoder's features, for frames that recur", least=0, role=Role.NONE
    )
    blind: bool = setting(False, "a control: every frame is black")


@dataclass(kw_only=True)
class BackboneSettings(VisionSettings, LanguageSettings):
    def backbones(self) -> dict[str, str | None]:
        """All that is loaded by a name or a path, by its setting."""
        return self.language_models() | {"vision": self.vision, "vision_file": self.vision_file}
