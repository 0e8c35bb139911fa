"""Draws a mix from a seed. Each feature is one function that changes the mix, or leaves it.

A feature has a random stream of its own, so adding one leaves a seed's other draws as they are. It
sees what the features above it drew, and keeps the mix valid: a refusal tests nothing.
"""

import json
import math
import random
from dataclasses import dataclass, field

from preference_pairs import as_chats, lines_of, text_pairs
from proteins import proteins
from support import documents, json_lines, prose

from megatron_bridge.testing.verification.optimizers import LEARNING_RATE
from random_mixes.modules import TEACHER_VOCABULARY

FEATURES = []
MOST_RANKS = 4
STEP_EVENTS = ("step_start", "forward_start", "backward_end", "gradients_ready")
STEP_EVENTS += ("weights_updated", "step_end", "metrics_ready")
OTHER_EVENTS = ("train_start", "update_skipped", "epoch_end", "eval_start", "eval_end", "last_step")


@dataclass
class Layout:
    ranks: int = 1
    parallel: dict = field(default_factory=dict)
    micro_batch_size: int = 1

    def size(self, kind):
        return self.parallel.get(kind, 1)

    @property
    def dp(self):
        return self.ranks // (self.size("tp") * self.size("cp") * self.size("pp"))

    @property
    def chunks(self):
        return self.size("pp") * self.size("vpp")

    @property
    def fewest_microbatches(self):
        return self.size("pp") if self.size("vpp") > 1 else 1

    @property
    def holds_weights(self):
        """Whether a hook may use `run.parameters()`."""
        is_late = self.parallel.get("overlap_param_gather")
        return not is_late and self.parallel.get("shard") != "parameters"


@dataclass
class Mix:
    seed: int
    recipe: dict = field(default_factory=dict)
    """By dotted keys, and without the layout."""
    files: dict = field(default_factory=dict)
    one_rank: Layout = field(default_factory=Layout)
    first: Layout = field(default_factory=Layout)
    second: Layout = field(default_factory=Layout)
    """The run breaks off in the first layout, and resumes in both."""
    steps: int = 0
    break_off: dict = field(default_factory=dict)
    """The options of `hooks.BreakOff`, with `when` as a fraction of the run."""
    is_remote: bool = False
    """Whether the run that breaks off lives in an object store, and loses its local folder."""
    branches: bool = False
    """Whether a branch also goes on from where the run broke off."""
    layouts_agree: bool = True
    """False with a feature for which the manual promises layouts the same steps, but not losses."""
    overflows: bool = False
    """Whether fp16 overflows, in steps that may depend on the layout."""

    @property
    def layouts(self):
        return self.first, self.second

    @property
    def dtype(self):
        return self.recipe.get("hooks.mixed_precision.dtype", "fp32")

    def multiple_of(self, kind):
        return math.lcm(*(layout.size(kind) for layout in self.layouts))

    def has(self, key):
        return any(f"{each}.".startswith(f"{key}.") for each in self.recipe)

    def set(self, section, **values):
        self.recipe |= {f"{section}.{key}": value for key, value in values.items()}

    def add_hook(self, name, kind, **options):
        self.set(f"hooks.{name}", type=f"random_mixes.hooks:{kind}", **options)


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def among(self, *choices):
        return self.choice(choices)

    def some(self, probability=0.5, **options):
        return {key: value for key, value in options.items() if self.chance(probability)}


def draw_mix(seed, features=FEATURES):
    mix = Mix(seed, {"seed": seed, "device": "cpu", "hooks.console": False})
    for each in features:
        each(mix, Draw(f"{seed} {each.__name__}"))
    return mix


def feature(function):
    FEATURES.append(function)
    return function


# The model and the layouts


@feature
def family(mix, draw):
    mix.set("model", family=draw.among("llama", "llama", "llama", "gpt", "esm2"))


@feature
def experts(mix, draw):
    if mix.recipe["model.family"] == "llama" and draw.chance(0.45):
        mix.set("model.moe", router_topk=draw.among(1, 2, 2), **draw.some(0.3, layer_freq=2))


@feature
def layouts(mix, draw):
    mix.first = _layout(mix, draw, draw.among(2, 2, 2, 3, 4, 4))
    mix.second = _layout(mix, draw, draw.among(1, 2, 2, 3, 4))


def _layout(mix, draw, ranks):
    kinds = ["dp", "dp", "tp", "pp", "cp"]
    parallel = {}
    for factor in {1: (), 4: (2, 2)}.get(ranks, (ranks,)):
        if (kind := draw.choice(kinds)) != "dp":
            parallel[kind] = parallel.get(kind, 1) * factor
    layout = Layout(ranks, parallel)
    if "tp" in parallel and (mix.has("model.moe") or draw.chance(0.5)):
        parallel["sequence_parallel"] = True
    if "pp" in parallel and draw.chance(0.5 if parallel["pp"] == 2 else 0.2):
        parallel["vpp"] = 2
    replicas = layout.dp * layout.size("cp")
    if mix.has("model.moe") and replicas > 1 and draw.chance(0.6):
        parallel["ep"] = draw.choice([n for n in range(2, replicas + 1) if replicas % n == 0])
    levels = ["none", "optimizer"] + ["gradients", "parameters"] * ("pp" not in parallel)
    shard = parallel["shard"] = draw.choice(levels)
    if shard in ("optimizer", "gradients") and draw.chance(0.35):
        parallel["overlap_param_gather"] = True
    elif shard in ("none", "optimizer") and draw.chance(0.3):
        parallel["overlap_grad_reduce"] = False
    return layout


@feature
def depth(mix, draw):
    layers = max(layout.chunks for layout in mix.layouts) + draw.among(0, 0, 1)
    mix.set("model", num_layers=layers)
    for layout in mix.layouts:
        if layout.chunks > 1 and (layers % layout.chunks or draw.chance(0.2)):
            counts = [1] * (layout.chunks - 1) + [draw.among(0, 1, 1)]
            while sum(counts) < layers:
                counts[draw.randrange(len(counts))] += 1
            layout.parallel["layers_per_chunk"] = counts


@feature
def widths(mix, draw):
    tp, name = mix.multiple_of("tp"), mix.recipe["model.family"]
    groups = tp * (draw.among(1, 2, 3) if tp == 1 else 1)
    heads = groups * (draw.among(1, 2) if name == "llama" and groups < 6 else 1)
    channels = draw.among(4, 6, 8) if heads > 2 else draw.among(10, 16)
    mix.set("model", num_attention_heads=heads, hidden_size=heads * channels)
    mix.set("model", ffn_hidden_size=tp * draw.randint(20 // tp, 48 // tp))
    if name == "llama":
        mix.set("model", num_query_groups=groups, **draw.some(0.2, kv_channels=6))


@feature
def sequence_length(mix, draw):
    unit = 1
    for layout in mix.layouts:
        cp, tp = layout.size("cp"), layout.size("tp") ** layout.parallel.get("sequence_parallel", 0)
        unit = math.lcm(unit, cp * math.lcm(min(cp, 2), tp))
    mix.set("model", seq_length=unit * math.ceil(draw.randint(13, 24) / unit))


@feature
def expert_sizes(mix, draw):
    if mix.has("model.moe"):
        ep, tp = mix.multiple_of("ep"), mix.multiple_of("tp")
        count = ep * draw.randint(math.ceil(2 / ep), max(1, 5 // ep))
        sizes = {"ffn_hidden_size": tp * draw.among(5, 8, 16)}
        sizes["shared_expert_intermediate_size"] = tp * draw.among(7, 8)
        mix.set("model.moe", num_experts=count, **draw.some(**sizes))


@feature
def aligned_experts(mix, draw):
    """Experts are grouped only if their widths are multiples of 16 bytes."""
    if mix.has("model.moe") and draw.chance(0.5):
        hidden = math.lcm(8, 2 * mix.recipe["model.num_attention_heads"])
        mix.set("model", hidden_size=hidden * math.ceil(24 / hidden))
        mix.set("model.moe", ffn_hidden_size=8 * mix.multiple_of("tp"))


@feature
def load_balancing(mix, draw):
    if mix.has("model.moe"):
        mix.set("model.moe", aux_loss_coeff=draw.among(0, 0.01, 0.1))
        if draw.chance(0.1):
            mix.set("model.moe", router_load_balancing_type="aux_loss")
            mix.layouts_agree = False


@feature
def architecture(mix, draw):
    name = mix.recipe["model.family"]
    if name != "esm2":
        mix.set("model", **draw.some(0.4, tie_embeddings=False, vocab_size=draw.among(263, 384)))
    if name == "llama":
        scaling = {"rope_type": "linear", "factor": 2}
        mix.set("model", **draw.some(0.25, add_qkv_bias=True, qk_layernorm=True))
        mix.set("model", **draw.some(0.15, rope_scaling=scaling))


@feature
def attention_forms(mix, draw):
    if mix.recipe["model.family"] == "esm2":
        return
    if draw.chance(0.25):
        window = draw.randint(2, 9)
        mix.set("model", sliding_window=window, **draw.some(window_attn_skip_freq=2))
    caps = {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 0.5}
    mix.set("model", **draw.some(0.12, softmax_scale=0.2, **caps))


@feature
def layer_forms(mix, draw):
    if mix.recipe["model.family"] != "llama":
        return
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8}
    mix.set("model", **draw.some(0.12, rope_scaling=yarn, no_rope_freq=2))
    mix.set("model", **draw.some(0.2, norm_placement=draw.among("post", "sandwich")))
    where = draw.among("attention", "attention" if mix.has("model.moe") else "mlp")
    mix.set("model", **draw.some(0.12, add_bias_linear=where))
    if mix.has("model.qk_layernorm"):
        mix.set("model", **draw.some(qk_layernorm_across_heads=True))
    if mix.has("model.sliding_window"):
        mix.set("model", **draw.some(0.3, window_rotary_base=50))


@feature
def latent_attention(mix, draw):
    if mix.recipe["model.family"] == "llama" and draw.chance(0.15):
        others = "num_query_groups", "kv_channels", "qk_layernorm", "qk_layernorm_across_heads"
        for key in (*others, "add_qkv_bias", "add_bias_linear"):
            mix.recipe.pop(f"model.{key}", None)
        sizes = {"kv_lora_rank": 7, "qk_head_dim": 5, "qk_pos_emb_head_dim": 4}
        sizes |= {"v_head_dim": draw.among(6, 12), "q_lora_rank": draw.among(None, 9)}
        mix.set("model.multi_latent_attention", **sizes, **draw.some(rotary_interleaved=True))


@feature
def routing(mix, draw):
    if not mix.has("model.moe"):
        return
    options = {"router_score_function": "sigmoid", "router_topk_scaling_factor": 1.5}
    mix.set("model.moe", **draw.some(0.3, router_enable_expert_bias=True, **options))
    if mix.has("model.moe.shared_expert_intermediate_size"):
        mix.set("model.moe", **draw.some(shared_expert_gate=True))
    if mix.recipe["model.moe.num_experts"] in (4, 6) and draw.chance(0.4):
        mix.set("model.moe", router_num_groups=2, router_group_topk=1)


@feature
def own_layers(mix, draw):
    if mix.recipe["model.family"] != "llama" or not draw.chance(0.15):
        return
    classes = {"norm": "RootMeanSquare"}
    if not mix.has("model.moe"):
        classes["mlp"] = draw.among("SwiGLU", "GatedOutput", "Unsplit")
    if not (mix.has("model.softmax_scale") or mix.has("model.attn_logit_softcapping")):
        classes["core_attention"] = "Temperatures"
    chosen = draw.sample(sorted(classes), draw.randint(1, len(classes)))
    mix.set("model.layers", **{kind: f"layer_classes:{classes[kind]}" for kind in chosen})
    for layout in mix.layouts:
        if layout.parallel.get("overlap_param_gather"):
            layout.parallel["overlap_grad_reduce"] = True


@feature
def recomputation(mix, draw):
    if draw.chance(0.2):
        mix.set("model", recompute_granularity="full")
    elif draw.chance(0.25):
        modules = draw.sample(["core_attn", "mlp", "layernorm"], draw.randint(1, 3))
        if mix.recipe.get("model.norm_placement") == "post":
            modules = [each for each in modules if each != "layernorm"] or ["mlp"]
        mix.set("model", recompute_granularity="selective", recompute_modules=modules)


@feature
def dropout(mix, draw):
    if draw.chance(0.08):
        mix.set("model", dropout=0.1)
        mix.layouts_agree = False


# The batches and the optimizer


@feature
def batches(mix, draw):
    unit = math.lcm(*(layout.dp for layout in mix.layouts))
    least = max(3, *(layout.dp * layout.fewest_microbatches for layout in mix.layouts))
    size = unit * (math.ceil(least / unit) + draw.among(0, 0, 1))
    sizes = {0: size}
    if draw.chance(0.3):
        sizes[draw.randint(size, 4 * size)] = size + draw.among(unit, size)
    mix.set("train", global_batch_size=sizes)
    for layout in (mix.one_rank, *mix.layouts):
        share = math.gcd(*sizes.values()) // layout.dp
        most = size // layout.dp // layout.fewest_microbatches
        fitting = [n for n in range(1, most + 1) if share % n == 0]
        layout.micro_batch_size = draw.choice(fitting[-2:])


@feature
def uneven_resume(mix, draw):
    """A run keeps its batches on other ranks, even if they do not divide them."""
    first = mix.first
    replica = first.ranks // first.dp
    counts = [n for n in range(replica, MOST_RANKS + 1, replica) if n != first.ranks]
    if counts and first.size("ep") == 1 and draw.chance(0.15):
        mix.second = Layout(draw.choice(counts), dict(first.parallel), first.micro_batch_size)


@feature
def duration(mix, draw):
    mix.steps = draw.randint(6, 8)
    sizes, samples = mix.recipe["train.global_batch_size"], 0
    for _ in range(mix.steps):
        samples += sizes[max(start for start in sizes if start <= samples)]
    tokens = samples * mix.recipe["model.seq_length"]
    ways = {"train_iters": mix.steps, "train_samples": samples - 1, "train_tokens": tokens}
    key = draw.among("train_iters", *ways)
    mix.set("train", **{key: ways[key]})


@feature
def optimizer(mix, draw):
    # As in `verify`, whose tolerances count on this rate, and on Adam not blowing up pure noise.
    mix.set("optimizer", lr=LEARNING_RATE, eps=1e-6, clip_grad=draw.among(0, 0.3, 1, 1))
    groups = [
        {"match": "decoder.layers.0.*", "lr_mult": 0.5},
        {"match": "*layernorm*", "weight_decay": 0.2},
        {"match": "embedding.*", "lr_mult": 0, "weight_decay": 0},
    ]
    if draw.chance(0.3):
        mix.set("optimizer", groups=draw.sample(groups, draw.randint(1, 2)))


@feature
def learning_rate(mix, draw):
    style = draw.among("constant", "linear", "cosine", "WSD")
    mix.set("scheduler", lr_decay_style=style, **draw.some(0.4, lr_warmup_fraction=0.3))
    if style == "WSD":
        mix.set("scheduler", lr_wsd_decay_fraction=0.4)


@feature
def precision(mix, draw):
    dtype = draw.among("fp32", "fp32", "fp32", "fp32", "bf16", "fp16")
    if dtype == "fp16" and mix.multiple_of("ep") > 1:
        dtype = "bf16"
    if dtype != "fp32":
        mix.set("hooks.mixed_precision", dtype=dtype)
        for layout in mix.layouts:
            layout.parallel |= draw.some(0.2, grad_reduce_in_fp32=False)
    if dtype == "fp16":
        mix.overflows = draw.chance(0.3)
        scale = 2**19 if mix.overflows else 256
        mix.set("hooks.mixed_precision", initial_loss_scale=scale, loss_scale_window=3)
        mix.set("hooks.mixed_precision", hysteresis=draw.among(1, 2))


@feature
def fp8(mix, draw):
    if draw.chance(0.08) and not mix.has("model.layers.mlp"):
        mix.set("hooks.mixed_precision", dtype=mix.dtype, fp8="hybrid", backend="emulated")
        mix.set("hooks.mixed_precision", fp8_recipe=draw.among("delayed", "current", "block", "mx"))
        mix.layouts_agree = False


@feature
def loss_terms(mix, draw):
    fading = {"linear": {0: 0.01, 5: 0.001}}
    terms = {"cross_entropy": {"label_smoothing": 0.1}, "z_loss": {"weight": fading}}
    mix.set("loss.terms", **draw.some(0.2, **terms))


@feature
def distillation(mix, draw):
    if mix.recipe["model.family"] != "esm2" and draw.chance(0.08):
        mix.set("model", vocab_size=TEACHER_VOCABULARY)
        mix.set("loss.terms.distillation", teacher="random_mixes.modules:teacher", weight=0.5)


@feature
def preference_pairs(mix, draw):
    if mix.recipe["model.family"] == "esm2" or not draw.chance(0.15):
        return
    mix.set("data", pairs=True)
    mix.set("loss.terms.dpo", beta=0.2)
    if not mix.has("loss.terms.cross_entropy") and draw.chance(0.5):
        mix.set("loss.terms", cross_entropy=False)
    if mix.recipe.get("model.moe.router_enable_expert_bias"):
        mix.set("model.moe", router_bias_update_rate=0)
    if mix.has("model.moe") and mix.dtype != "fp32":  # rounding can send a token to another expert
        mix.layouts_agree = False


# The data


def _records(mix, kind, count, seed):
    if mix.recipe["model.family"] == "esm2":
        return "".join(json.dumps({"sequence": each}) + "\n" for each in proteins(count, seed=seed))
    if mix.has("data.pairs"):
        pairs = text_pairs(2 * count, seed, longest=30)
        if kind == "chats":
            pairs = [as_chats(each | {"prompt": each["prompt"][:2]}) for each in pairs]
        return lines_of(pairs)
    texts = documents(2 * count, seed)
    if kind == "documents":
        return json_lines(texts)
    if kind == "prose":
        return json_lines([prose(40 * count + seed)[seed:]] * 2)
    pairs = list(zip(texts[::2], texts[1::2], strict=True))
    turns = [[("user", asked[:2]), ("assistant", answer)] for asked, answer in pairs]
    chats = [[{"role": role, "content": text} for role, text in each] for each in turns]
    return "".join(json.dumps({"messages": each}) + "\n" for each in chats)


def _source(mix, draw, name, count):
    kinds = ["chats"] if mix.has("data.chat_template") else ["documents", "documents", "prose"]
    kind = draw.choice(kinds)
    for shard in range(draw.randint(1, 3)):
        mix.files[f"{name}/{shard}.jsonl"] = _records(mix, kind, count, draw.randrange(1000))
    return {"path": f"{name}/*.jsonl", "name": name}


@feature
def chats(mix, draw):
    if mix.recipe["model.family"] != "esm2" and draw.chance(0.2):
        mix.files["short.jinja"] = (
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}"
            "{% if add_generation_prompt %}a:{% endif %}"
        )
        mix.set("data", chat_template="short.jinja")
        if not mix.has("data.pairs"):
            mix.set("data", text_field="messages")


@feature
def sources(mix, draw):
    """Few enough records that some runs pass the end of an epoch."""
    names = ["web", "code", "books"][: draw.among(1, 1, 2, 3)]
    mix.set("data", train=[_source(mix, draw, name, draw.among(12, 40)) for name in names])
    mix.set("data", **draw.some(0.25, prefetch=draw.among(0, 2), shuffle_window=8))


@feature
def packing(mix, draw):
    if mix.has("data.pairs"):
        return
    mix.set("data", packing=draw.chance(0.5))
    if not mix.has("data.chat_template") and mix.recipe["model.family"] != "esm2":
        mix.set("data", **draw.some(0.4, whole_documents=draw.chance(0.5)))


@feature
def streams(mix, draw):
    if draw.chance(0.3):
        train = mix.recipe["data.train"]
        for source in draw.sample(train, draw.randint(1, len(train))):
            source["streaming"] = True
        mix.set("data", readers=draw.among(1, 2, 8), shuffle_buffer=draw.among(5, 1000))


def _is_streamed(mix):
    return any("streaming" in source for source in mix.recipe["data.train"])


@feature
def blend(mix, draw):
    if len(train := mix.recipe["data.train"]) == 1:
        return
    if _is_streamed(mix) or draw.chance(0.5):
        for source in train:
            source["weight"] = draw.among(1, 2, 0.3, {0: 1, draw.randint(5, 25): 4})
    else:
        mix.set("data", **draw.among({}, {"blend": "even"}, {"temperature": 2}))
    if draw.chance(0.2):  # over a period in which every source gets a sample
        batch = math.gcd(*mix.recipe["train.global_batch_size"].values())
        fits_a_batch = mix.has("data.blend") and batch >= len(train)
        mix.set("data", fixed_shares=fits_a_batch or 60)


@feature
def evaluation(mix, draw):
    if draw.chance(0.4):
        return
    if _is_streamed(mix) or draw.chance(0.7):
        mix.set("data", valid=[_source(mix, draw, "valid", 3)])
        mix.set("data", **draw.some(0.25, test=["valid/0.jsonl"]))
    else:
        mix.set("data", split=[3, 1])
    mix.set("hooks.evaluation", every=draw.randint(3, 5), samples=draw.among(1, 5, 7))
    mix.set("hooks.evaluation", **draw.some(0.2, at_start=True))


# The hooks


def _in_the_model(mix, patterns):
    """Other forms of attention and of the MLP have other names."""
    if mix.has("model.multi_latent_attention"):
        patterns = [each.replace("linear_qkv", "linear_kv_up_proj") for each in patterns]
    if mix.has("model.layers.mlp"):
        patterns = [each for each in patterns if "linear_fc" not in each]
    return patterns


@feature
def lora(mix, draw):
    if draw.chance(0.3):
        targets = ["*.linear_qkv", "*.linear_proj"]
        if not (mix.has("model.moe") and mix.multiple_of("tp") > 1):
            targets += ["*.linear_fc1", "*.linear_fc2"]
        targets = _in_the_model(mix, targets)
        targets = draw.sample(targets, draw.among(1, len(targets), len(targets)))
        mix.set("hooks.lora", rank=draw.among(1, 2, 3, 8), targets=targets)
        mix.set("hooks.lora", **draw.some(0.25, train=["*layernorm*"]))
        mix.recipe.pop("optimizer.groups", None)  # each must match a trained parameter


@feature
def freezing(mix, draw):
    if not mix.has("hooks.lora") and draw.chance(0.3):
        choices = ["embedding.*", "decoder.layers.0.*", "*.self_attention.*", "*.linear_fc1.*"]
        choices += ["*.experts.*", "*.experts.1.*", "*.router.*"] * mix.has("model.moe")
        patterns = draw.sample(_in_the_model(mix, choices), draw.randint(1, 2))
        mix.set("hooks.finetune", **{draw.among("freeze", "freeze", "train"): patterns})
        mix.recipe.pop("optimizer.groups", None)


@feature
def patches(mix, draw):
    if draw.chance(0.12):
        patch = {"add": "*.mlp.adapter", "build": "random_mixes.modules:bottleneck"}
        mix.set("hooks.finetune", patches=[patch | {"options": {"width": draw.among(1, 3, 8)}}])
        for layout in mix.layouts:
            if layout.parallel.get("overlap_param_gather"):
                layout.parallel["overlap_grad_reduce"] = True


@feature
def optimizer_classes(mix, draw):
    choices = [
        {"name": "muon", "options": {"ns_dtype": "fp32"}},
        {"name": "torch.optim:SGD", "options": {"momentum": 0.9}},
        {"name": "torch.optim:AdamW", "elementwise": False},
        *({"name": f"optimizer_classes:{name}"} for name in ("Shampoo", "Untidy", "Langevin")),
    ]
    if draw.chance(0.5):
        mix.set("optimizer", **draw.choice(choices[:1] * 3 + choices))
    if draw.chance(0.25):
        group = {
            "match": draw.choice(_in_the_model(mix, ["*.linear_qkv.*", "decoder.layers.0.*"]))
        } | draw.choice(choices)
        mix.set("optimizer", groups=[group, *mix.recipe.get("optimizer.groups", ())])
    if draw.chance(0.5) and (mix.has("optimizer.name") or mix.has("optimizer.groups")):
        mix.add_hook("buckets", "SmallBuckets", elements=draw.among(100, 2000))


@feature
def decay_function(mix, draw):
    if mix.recipe["scheduler.lr_decay_style"] != "WSD" and draw.chance(0.15):
        mix.set("scheduler", lr_decay_style="random_mixes.modules:staircase")


@feature
def ema(mix, draw):
    if draw.chance(0.35):
        mix.set("hooks.ema", decay=0.8, **draw.some(0.3, warmup=3, start=3, every=2, on_host=True))


@feature
def samples(mix, draw):
    if mix.recipe["model.family"] != "esm2" and draw.chance(0.2):
        weights = draw.among("live", "ema") if mix.has("hooks.ema") else "live"
        mix.set("hooks.samples", prompts=["The ", "A"], max_tokens=3, weights=weights)
        mix.set("hooks.samples", every=draw.among(2, 3), **draw.some(0.4, temperature=1.0))


@feature
def multiple_choice(mix, draw):
    if mix.recipe["model.family"] == "esm2" or draw.chance(0.75):
        return
    words = "red", "a cat", "nine", "up"
    records = [
        {"ctx": text, "endings": draw.sample(words, draw.randint(2, 4)), "label": 1}
        for text in documents(5, draw.randrange(1000))
    ]
    mix.files["questions.jsonl"] = "".join(json.dumps(each) + "\n" for each in records)
    mix.set("hooks.multiple_choice", tasks="questions.jsonl", every=draw.randint(2, 5))
    mix.set("hooks.multiple_choice", **draw.some(0.3, at_start=True, samples=3))
    if mix.has("hooks.ema"):
        mix.set("hooks.multiple_choice", weights=draw.among("ema", ["live", "ema"]))


@feature
def checkpoints(mix, draw):
    mix.set("hooks.checkpoint", every=draw.randint(2, 4), background=draw.chance(0.6))
    mix.set("hooks.checkpoint", keep=draw.among(None, 1, 2, 3))
    is_comparable = mix.layouts_agree and mix.dtype == "fp32"  # or the best step is a toss-up
    if mix.has("hooks.evaluation") and is_comparable and draw.chance(0.2):
        mix.set("hooks.checkpoint", best="val/loss")


@feature
def statistics(mix, draw):
    mix.set("numeric_checks", **draw.some(0.3, params_norm=True))
    if all(layout.holds_weights for layout in mix.layouts):
        mix.set("numeric_checks", **draw.some(0.3, replica_hash_every=2))


@feature
def layer_statistics(mix, draw):
    if draw.chance(0.12):
        mix.set("hooks.layer_statistics", every=draw.among(1, 3))


@feature
def edits(mix, draw):
    if draw.chance(0.1):
        mix.add_hook("halves", "HalveGradients")
    if draw.chance(0.3) and all(layout.holds_weights for layout in mix.layouts):
        mix.add_hook("shrinks", "ShrinkWeights")


@feature
def batch_edits(mix, draw):
    if draw.chance(0.25):
        mix.add_hook("corrupts", "CorruptRows", **draw.some(0.3, every=2))


@feature
def module_losses(mix, draw):
    if not draw.chance(0.25):
        return
    choices = ["embedding", "decoder.layers.0", "decoder.layers.?", "*.mlp", "*layernorm"]
    choices += ["*.linear_qkv", "*.core_attention", "*.linear_proj"]
    if mix.recipe.get("model.qk_layernorm"):  # whose output has a row for each head
        choices.remove("*layernorm")
    if mix.has("model.multi_latent_attention") and "*layernorm" in choices:
        choices.remove("*layernorm")  # tensor parallelism is taken to split its q_layernorm
    modules = draw.sample(_in_the_model(mix, choices), draw.randint(1, 3))
    mix.add_hook("penalty", "PenalizeOutputs", modules=modules, **draw.some(0.3, every=2))


@feature
def whole_edits(mix, draw):
    if draw.chance(0.25):
        mix.add_hook("whole", "EditWhole", what=draw.among("gradients", "weights", "both"))


def _asker(draw):
    return draw.among("all", "first", "last")


@feature
def rates(mix, draw):
    events = STEP_EVENTS + ("metrics_ready",) * 2 + ("eval_end", "update_skipped")
    for setting in draw.sample(["lr_scale", "weight_decay"], draw.among(0, 0, 1, 2)):
        options = {"event": draw.choice(events), "who": _asker(draw), "every_nth": draw.among(1, 3)}
        kind = draw.among("SetRate", "SetRate", "SetRateForGood")
        mix.add_hook(setting, kind, setting=setting, **options)
    if mix.has("hooks.evaluation") and draw.chance(0.2):
        mix.set("hooks.reduce_on_plateau", patience=1, min_delta=99)


@feature
def data_requests(mix, draw):
    events = STEP_EVENTS + ("metrics_ready",) * 2 + ("eval_end", "update_skipped")
    for kind in draw.sample(["blend", "skip"], draw.among(0, 0, 1, 2)):
        options = {"event": draw.choice(events), "who": _asker(draw), "every_nth": draw.among(1, 3)}
        mix.add_hook(f"data_{kind}", "SteerData", to=kind, **options)


@feature
def sequence_length_warmup(mix, draw):
    is_allowed = mix.recipe["model.family"] != "esm2" and not mix.has("loss.terms.dpo")
    if is_allowed and draw.chance(0.15):
        options = {"duration": mix.steps - 1, "start": 4, "multiple_of": draw.among(1, 4)}
        mix.set("hooks.sequence_length_warmup", truncate=draw.chance(0.3), **options)


@feature
def skips(mix, draw):
    if draw.chance(0.35):
        steps = draw.sample(range(1, mix.steps + 1), draw.randint(1, 2))
        mix.add_hook("skips", "Skip", steps=steps, who=_asker(draw))


@feature
def divergence(mix, draw):
    if draw.chance(0.25):
        start = draw.randint(1, mix.steps - 1)
        mix.add_hook("poison", "Poison", steps=[start, start + 1][: draw.among(1, 2, 2)])
        mix.set("hooks.spike_guard", patience=2)


@feature
def requests(mix, draw):
    kinds = ["save", "tag", "stop", "roll_back", "replay"]
    kinds += ["evaluate"] * mix.has("hooks.evaluation")
    for number in range(draw.among(0, 1, 1, 2, 3)):
        kind = draw.choice(kinds)
        event = draw.choice(STEP_EVENTS + ("metrics_ready",) * 2 + OTHER_EVENTS)
        step = draw.randint(4 if kind == "stop" else 2, mix.steps)
        mix.add_hook(f"asks{number}", "Ask", to=kind, event=event, step=step, who=_asker(draw))


@feature
def queries(mix, draw):
    if mix.recipe["model.family"] != "esm2" and draw.chance(0.3):
        event = draw.choice((*STEP_EVENTS, "metrics_ready", "eval_start", "eval_end"))
        weights = draw.among("live", "ema") if mix.has("hooks.ema") else "live"
        options = {"event": event, "who": _asker(draw), "every_nth": draw.among(2, 3)}
        mix.add_hook("queries", "Query", weights=weights, **options)


@feature
def state_that_outlasts_rollbacks(mix, draw):
    if mix.has("hooks.asks0") and draw.chance(0.3):
        mix.set("hooks.asks0", type="random_mixes.hooks:AskOnce")


@feature
def break_off(mix, draw):
    how, event = draw.among("stop", "stop", "kill"), draw.choice(STEP_EVENTS)
    mix.break_off = {"how": how, "event": event, "who": _asker(draw), "when": draw.random()}


@feature
def remote(mix, draw):
    mix.is_remote = draw.chance(0.25)


@feature
def branch(mix, draw):
    """Not with rollbacks, since a branch cannot return to a checkpoint of its trunk."""
    asked = [value for key, value in mix.recipe.items() if key.endswith(".to")]
    rolls_back = mix.has("hooks.spike_guard") or {"roll_back", "replay"} & set(asked)
    mix.branches = not rolls_back and draw.chance(0.5)
