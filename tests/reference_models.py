"""transformers' Llama and GPT-2 at the tiny recipe's size, and our weights under their names."""

import torch
import transformers
from support import Probe, local_weights, whole_weights

LAYERS, HIDDEN, FFN, HEADS, VOCABULARY = 4, 32, 48, 4, 257


class Tape(Probe):
    def on_train_start(self, event):
        self._start = whole_weights([local_weights(event.run)])

    def on_step_start(self, event):
        self._seen.append({"batches": []})

    def on_forward_start(self, event):
        self._seen[-1]["batches"].append(event.batch.clone())

    def on_gradients_ready(self, event):
        self._seen[-1]["norms"] = event.norms()
        self._seen[-1]["gradients"] = {
            slot.shard.name: slot.master.grad.view_as(slot.shard.parameter)[
                : slot.shard.shape[0]
            ].clone()
            for slot in event.run.engine.optimizer.slots
        }

    def on_last_step(self, event):
        self._end = whole_weights([local_weights(event.run)])


def split_qkv(fused, groups):
    """Megatron keeps each query group's queries, key and value together."""
    head = HIDDEN // HEADS
    by_group = fused.view(groups, -1, *fused.shape[1:])
    parts = by_group.split([HEADS // groups * head, head, head], dim=1)
    return [part.flatten(0, 1) for part in parts]


def as_llama(ours):
    theirs = {
        "model.embed_tokens.weight": ours["embedding.word_embeddings.weight"],
        "model.norm.weight": ours["decoder.final_layernorm.weight"],
    }
    if "output_layer.weight" in ours:
        theirs["lm_head.weight"] = ours["output_layer.weight"]
    for i in range(LAYERS):
        at = f"decoder.layers.{i}."
        q, k, v = split_qkv(ours[at + "self_attention.linear_qkv.weight"], groups=2)
        gate, up = ours[at + "mlp.linear_fc1.weight"].chunk(2)
        layer = {
            "input_layernorm": ours[at + "input_layernorm.weight"],
            "self_attn.q_proj": q,
            "self_attn.k_proj": k,
            "self_attn.v_proj": v,
            "self_attn.o_proj": ours[at + "self_attention.linear_proj.weight"],
            "post_attention_layernorm": ours[at + "pre_mlp_layernorm.weight"],
            "mlp.gate_proj": gate,
            "mlp.up_proj": up,
            "mlp.down_proj": ours[at + "mlp.linear_fc2.weight"],
        }
        theirs |= {f"model.layers.{i}.{name}.weight": value for name, value in layer.items()}
    return theirs


def as_gpt2(ours):
    theirs = {
        "transformer.wte.weight": ours["embedding.word_embeddings.weight"],
        "transformer.wpe.weight": ours["embedding.position_embeddings.weight"],
    }
    names = {
        "ln_1": "input_layernorm",
        "attn.c_attn": "self_attention.linear_qkv",
        "attn.c_proj": "self_attention.linear_proj",
        "ln_2": "pre_mlp_layernorm",
        "mlp.c_fc": "mlp.linear_fc1",
        "mlp.c_proj": "mlp.linear_fc2",
    }
    for kind in ("weight", "bias"):
        theirs[f"transformer.ln_f.{kind}"] = ours[f"decoder.final_layernorm.{kind}"]
        for i in range(LAYERS):
            for their_name, our_name in names.items():
                value = ours[f"decoder.layers.{i}.{our_name}.{kind}"]
                value = torch.cat(split_qkv(value, HEADS)) if "qkv" in our_name else value
                theirs[f"transformer.h.{i}.{their_name}.{kind}"] = value.t()
    return theirs


def llama(tied):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=HIDDEN,
        intermediate_size=FFN,
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        rms_norm_eps=1e-5,
        tie_word_embeddings=tied,
        attn_implementation="eager",
    )
    return transformers.LlamaForCausalLM(config), as_llama


def gpt2(tied):
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY,
        n_positions=16,
        n_embd=HIDDEN,
        n_inner=FFN,
        n_layer=LAYERS,
        n_head=HEADS,
        tie_word_embeddings=tied,
        attn_implementation="eager",
        **dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0),
        **dict.fromkeys(["bos_token_id", "eos_token_id"], 256),
    )
    return transformers.GPT2LMHeadModel(config), as_gpt2
