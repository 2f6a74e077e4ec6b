"""What the guided agent adds to `policy.*`."""

from dataclasses import dataclass

from llarp.config.plugins import DECODERS
from llarp.config.schema import setting
from llarp.policy.features.settings import FeatureSettings

PRESETS_ARE = "The guided agent, which has a second model and hand-written rules, and is not LLaRP"
DECODERS.built_in["grounded"] = "llarp.methods.guided.decoder:GroundedDecoder"
DECODERS.caveats["grounded"] = "the guided agent, which has hand-written rules"


@dataclass(kw_only=True)
class Settings(FeatureSettings):
    reader: str | None = setting(None, "the guided agent's second language model, which writes its plans")

    def language_models(self) -> dict[str, str | None]:
        return super().language_models() | {"reader": self.reader}
