"""Losses. Each takes `reduction="mean"`, `"sum"` or `"none"` last, and gives float32 (float64 for float64 input)."""

from tilewright._ops.losses.composed import (
    cross_entropy_loss,
    label_smoothed_cross_entropy,
    seq2seq_loss,
    wasserstein_distance,
)
from tilewright._ops.losses.ctc import ctc_loss
from tilewright._ops.losses.info_nce import info_nce_loss
from tilewright._ops.losses.load_balance import load_balance_loss
from tilewright._ops.losses.nt_xent import nt_xent_loss
from tilewright._ops.losses.pointwise import (
    asymmetric_bce,
    binary_cross_entropy_loss,
    contrastive_divergence_loss,
    ddpm_noise_pred_loss,
    huber_loss,
    log_cosh_loss,
    mae_loss,
    mse_loss,
    persistent_cd_loss,
    score_matching_loss,
    smooth_l1_loss,
    vlb_loss,
)
from tilewright._ops.losses.rows.classes import focal_loss, js_divergence, kl_divergence, z_loss
from tilewright._ops.losses.rows.pairs import (
    contrastive_loss,
    cosine_embedding_loss,
    denoising_score_matching_loss,
    implicit_score_matching_loss,
    triplet_loss,
)

__all__ = [
    "asymmetric_bce",
    "binary_cross_entropy_loss",
    "contrastive_divergence_loss",
    "contrastive_loss",
    "cosine_embedding_loss",
    "cross_entropy_loss",
    "ctc_loss",
    "ddpm_noise_pred_loss",
    "denoising_score_matching_loss",
    "focal_loss",
    "huber_loss",
    "implicit_score_matching_loss",
    "info_nce_loss",
    "js_divergence",
    "kl_divergence",
    "label_smoothed_cross_entropy",
    "load_balance_loss",
    "log_cosh_loss",
    "mae_loss",
    "mse_loss",
    "nt_xent_loss",
    "persistent_cd_loss",
    "score_matching_loss",
    "seq2seq_loss",
    "smooth_l1_loss",
    "triplet_loss",
    "vlb_loss",
    "wasserstein_distance",
    "z_loss",
]
