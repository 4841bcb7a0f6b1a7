"""Import this, and the Auto classes of `transformers` open the folders that `model.save` writes."""

from lightning_utilities.core.imports import RequirementCache

if not RequirementCache("transformers>=5.27"):
    raise ImportError(
        "this needs transformers 5.27 or later; run pip install '.[transformers]' in hyenakit's "
        "folder, or pip install -U transformers accelerate"
    )

from transformers import AutoConfig, AutoModelForCausalLM

from hyenakit.integrations.transformers.config import HyenakitConfig
from hyenakit.integrations.transformers.model import HyenakitForCausalLM

__all__ = ["HyenakitConfig", "HyenakitForCausalLM"]

AutoConfig.register(HyenakitConfig.model_type, HyenakitConfig, exist_ok=True)
AutoModelForCausalLM.register(HyenakitConfig, HyenakitForCausalLM, exist_ok=True)
