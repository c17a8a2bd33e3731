"""Every flag and variable of llama.cpp's `common/arg.cpp` and of llama-bench, with some that it has dropped.

`rows.read_rows` explains the notation. The keys of a row's rules are patterns for the value; the first match holds.
"""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from ...options import LOOKUP, MOST_DRAFT_TOKENS, MTP, NONE
from .rows import AUTO, FALSE, TRUE, Exports, Idle, Means, Outcome, Refused, Row, ValueRule, read_rows

Rules = Mapping[str, ValueRule]
Line = tuple[str, Outcome | None, Rules]

_ZERO, _NEGATIVE = r"0*\.?0+\.?", r"-[\d.]*[1-9][\d.]*"
_UNSET: Rules = {f"{_ZERO}|{_NEGATIVE}": None}
_EVERY_LAYER = str(1 << 31)
_OFF = Idle("at this value it is off, as it always is here")
_DEFAULT = Idle("this value is the only behaviour here")
SWEEP = r".*,.*|\d+-\d+([+*]\d+)?"
"""llama-bench measures each value of a list or a range."""


def _works(entries: str, rules: Rules | None = None, means: str | None = None) -> Line:
    return entries, Means(means) if means else None, rules or {}


def _idle(reason: str, entries: str) -> Line:
    return entries, Idle(reason), {}


def _refused(advice: str, entries: str, rules: Rules | None = None) -> Line:
    return entries, Refused(advice), rules or {}


def _cards(names: str) -> str:
    return ",".join(f"cuda:{index}" for index in re.findall(r"\d+", names))


def listed_files(text: str) -> list[str]:
    """Commas part them, unless a file has that very name."""
    return [text] if os.path.exists(os.path.expanduser(text)) else text.split(",")


def _at_full_scale(files: str) -> str:
    """Both flags for adapters fill one list, since an adapter's id is its place on the command line."""
    return ",".join(f"{file}:1" for file in listed_files(files))


def _folder_unless_a_session(path: str) -> str | Idle:
    if os.path.isfile(path):
        with suppress(OSError), open(path, "rb") as file:
            if file.read(4) == b"nsgg":
                return Idle("that is a session file of llama.cpp's. Name a folder to keep prefixes in")
    return path


_MODEL = [
    _works("--help -h --usage, --model -m N $MODEL, --hf-repo -hf -hfr N $HF_REPO, --hf-file -hff N $HF_FILE"),
    ("-hft --hf-token N", Exports("HF_TOKEN"), {}),
    ("--offline $OFFLINE", Exports("HF_HUB_OFFLINE"), {"": "1"}),
    _works("""--context -c --ctx-size N $CTX_SIZE, --batch -ub --ubatch-size N $UBATCH, --batch-size -b N $BATCH,
        --main-gpu -mg N $MAIN_GPU, --override-tensor -ot N $OVERRIDE_TENSOR, --kv-offload -kvo $KV_OFFLOAD,
        --no-kv-offload -nkvo $NO_KV_OFFLOAD, --rope-scaling N $ROPE_SCALING_TYPE, --rope-scale N $ROPE_SCALE"""),
    _works("""--threads -t N $THREADS, --rope-freq-base N $ROPE_FREQ_BASE, --rope-freq-scale N $ROPE_FREQ_SCALE,
        --yarn-orig-ctx N $YARN_ORIG_CTX""", _UNSET),
    _works("""--parallel -np N $N_PARALLEL, --yarn-attn-factor N $YARN_ATTN_FACTOR, --yarn-beta-slow N $YARN_BETA_SLOW,
        --yarn-beta-fast N $YARN_BETA_FAST""", {_NEGATIVE: None}),
    _works("--gpu-layers -ngl --n-gpu-layers N $N_GPU_LAYERS", {"auto": None, r"all|-\d+": "-1"}),
    _works("--snapshots -ctxcp --ctx-checkpoints --swa-checkpoints N $CTX_CHECKPOINTS"),
    _works("--tensor-split -ts N $TENSOR_SPLIT", {"0": None}),
    _works("--split-mode -sm N $SPLIT_MODE", {"row|tensor": Idle("cards share a model by whole layers")}),
    _works("--devices -dev --device N $DEVICE", {
        "none": "cpu",
        r"CUDA\d+([,/]CUDA\d+)*": _cards,
        r"(.*[,/])?(Vulkan|ROCm|SYCL|MTL|Metal|RPC|CANN|MUSA|BLAS)\d*([,/].*)?":
            Refused("the only accelerators are NVIDIA's. Use -dev CUDA0, or -dev none"),
    }),
    _works("--cpu-moe [N], -cmoe $CPU_MOE", {"": _EVERY_LAYER}, means="--cpu-moe"),
    _works("--cpu-moe --n-cpu-moe -ncmoe N $N_CPU_MOE"),
    _works("--flash-attn -fa [on] $FLASH_ATTN", {f"|{TRUE}": "on", FALSE: "off", AUTO: "auto"}),
    _works("--cache-type-k -ctk N $CACHE_TYPE_K, --cache-type-v -ctv N $CACHE_TYPE_V", {
        "bf16|q4_1|q5_0|q5_1|iq4_nl": Refused("the cache has no such type. Use f16, f32, q8_0 or q4_0"),
    }),
    _idle("one set of threads does all the work, and -t counts them", """-tb --threads-batch N,
        -td --threads-draft --spec-draft-threads N, -tbd --threads-batch-draft --spec-draft-threads-batch N"""),
    _idle("the system places and schedules the threads; see taskset, numactl and nice", """--numa N $NUMA,
        -C --cpu-mask -Cb --cpu-mask-batch -Cr --cpu-range -Crb --cpu-range-batch --cpu-strict --cpu-strict-batch N,
        --prio --prio-batch --poll --poll-batch N"""),
    _idle("the plan decides how weights are read and stored", """-lm --load-mode N $LOAD_MODE, --mlock $MLOCK,
        -lzm --lazy-mode N $LAZY_MODE, --mmap --no-mmap $MMAP $NO_MMAP, --no-host $NO_HOST,
        -dio --direct-io -ndio --no-direct-io $DIO $NO_DIO, --repack -nr --no-repack $REPACK $NO_REPACK"""),
    _idle("the plan decides what streams through a card", """--op-offload --no-op-offload,
        --moe-cache-mib N $MOE_CACHE_MIB, --moe-cache-cpu-share N $MOE_CACHE_CPU_SHARE"""),
    _idle("what -c and -ngl leave open is always fitted, and --devices cuda:0@20GiB limits a card",
        "-fit --fit [on] $FIT, -fitt --fit-target N $FIT_TARGET, -fitc --fit-ctx N $FIT_CTX"),
    _idle("one cache for all sequences is always on",
        "-kvu --kv-unified -no-kvu --no-kv-unified $KV_UNIFIED $NO_KV_UNIFIED"),
    _idle("the cache is paged, and reuses prefixes by itself", """--swa-full $SWA_FULL, -cram --cache-ram N $CACHE_RAM,
        -dt --defrag-thold N $DEFRAG_THOLD,
        -cms --checkpoint-min-step N $CHECKPOINT_MIN_SPACING_NT, --cache-reuse N $CACHE_REUSE,
        --cache-idle-slots --no-cache-idle-slots $CACHE_IDLE_SLOTS $NO_CACHE_IDLE_SLOTS,
        --cache-prompt --no-cache-prompt $CACHE_PROMPT $NO_CACHE_PROMPT, -sps --slot-prompt-similarity N"""),
    _idle("loading prepares all that a step needs", "--warmup --no-warmup"),
    _idle("logits that are not finite are always an error, and `seamline check` finds the cause", "--check-tensors"),
    _idle("only thinking is styled", "-co --color [on], --log-colors [on] $LOG_COLORS, --simple-io"),
    _idle("notes and timings always go to stderr, in one form", """-v --verbose --log-verbose, --log-disable,
        -lv --verbosity --log-verbosity N $LOG_VERBOSITY, --log-prefix --no-log-prefix $LOG_PREFIX $NO_LOG_PREFIX,
        --log-timestamps --no-log-timestamps $LOG_TIMESTAMPS $NO_LOG_TIMESTAMPS, --no-log-jsonl $NO_LOG_JSONL,
        --perf --no-perf $PERF $NO_PERF, --show-timings --no-show-timings $SHOW_TIMINGS $NO_SHOW_TIMINGS,
        --verbose-prompt, -ptc --print-token-count N"""),
    _idle("text is taken as it is", "--no-escape, --no-parse-special"),
    _refused("notes go to stderr as text. Keep them with 2> FILE",
        "--log-file N $LOG_FILE, --log-jsonl $LOG_JSONL, --log-prompts-dir N"),
    _refused("models come from files and from the Hugging Face hub. Download it and give its path, or use -hf",
        "-mu --model-url N $MODEL_URL, -dr --docker-repo N $DOCKER_REPO"),
    _refused("a model's shards lie in one folder. Give the first with -m", "--shard --ple N $SHARD"),
    _works("--lora N", {".*": _at_full_scale}),
    _works("--lora-scaled N:SCALE, --lora-init-without-apply"),
    _refused("control vectors are not applied. Steer the model with -sys or --logit-bias",
        "--control-vector --control-vector-scaled --control-vector-layer-range N"),
    _refused("metadata is read from the file. Edit it with gguf-set-metadata, or use --rope-freq-base and its kin",
        "--override-kv N"),
    _refused("machines are joined by torchrun. Start one rank on each, with --devices", "--rpc -rpc N $RPC"),
    _refused("pin those weights with -ot, as in -ot 'blk\\.[0-3]\\.ffn_=CPU'",
        "-ncffn --n-cpu-ffn N $N_CPU_FFN", {"0": _OFF}),
    _refused("YaRN always mixes fully. For plain interpolation use --rope-scaling linear",
        "--yarn-ext-factor N $YARN_EXT_FACTOR", {_NEGATIVE: _DEFAULT}),
    _refused("`seamline devices` lists them", "--list-devices"),
    _refused("`seamline --version` prints it", "--version"),
    _refused("`seamline list` lists the downloaded models", "-cl --cache-list"),
    _refused("there is no completion script. --help lists the flags", "--completion-bash"),
]  # fmt: skip

_SAMPLER = [
    _works("""--temperature --temp N $TEMPERATURE, --top-p N $TOP_P, --min-p N $MIN_P, --typical-p --typical N,
        --top-n-sigma --top-nsigma N, --xtc-probability N, --xtc-threshold N, --dynatemp-range N,
        --dynatemp-exponent --dynatemp-exp N, --repeat-last-n N, --repeat-penalty N $REPEAT_PENALTY, --ignore-eos,
        --presence-penalty N $PRESENCE_PENALTY, --frequency-penalty N $FREQUENCY_PENALTY, --logit-bias -l N"""),
    _works("--top-k N $TOP_K", {_NEGATIVE: "0"}),
    _works("--seed -s N", {"-1": None}),
    _refused("there is no DRY sampler. The nearest is --repeat-penalty", "--dry-multiplier N", {_ZERO: _OFF}),
    _refused("there is no Mirostat. The nearest are --min-p and --dynatemp-range", "--mirostat N", {_ZERO: _OFF}),
    _refused("there is no adaptive-p. The nearest is --xtc-probability", "--adaptive-target N", {_NEGATIVE: _OFF}),
    _refused("there is no tail-free sampler. The nearest is --min-p", "--tfs N", {r"1\.?0*": _OFF}),
    _idle("the sampler that it tunes is always off", """--mirostat-lr --mirostat-ent --adaptive-decay N,
        --dry-base --dry-allowed-length --dry-penalty-last-n --dry-sequence-breaker N"""),
    _refused("samplers run in llama.cpp's default order. Turn one off by its own flag, as in --top-k 0",
        "--samplers --sampler-seq --sampling-seq N",
        {"ed?skypmxt|penalties;(dry;)?top_n_sigma;top_k;typ(ical)?_p;top_p;min_p;xtc;temp(erature)?": _DEFAULT}),
    _idle("tokens are drawn on the host", "-bs --backend-sampling $BACKEND_SAMPLING"),
]  # fmt: skip

_REPLIES = [
    _works("--max-tokens -n --n-predict --predict N $N_PREDICT", {"-1|-2": None}),
    _works("""--stop -r --reverse-prompt N, --grammar N, --grammar-file N, --json-schema -j N, --json-schema-file -jf N,
        --chat-template-file N $CHAT_TEMPLATE_FILE,
        --draft -md --model-draft --spec-draft-model N $SPEC_DRAFT_MODEL $MODEL_DRAFT"""),
    _works("-hfd -hfrd --hf-repo-draft --spec-draft-hf N $SPEC_DRAFT_HF_REPO", means="--draft"),
    _works("--draft-tokens --draft-max --draft-n --spec-draft-n-max N $SPEC_DRAFT_N_MAX $DRAFT_MAX",
        {r"1[6-9]|[2-9]\d|[1-9]\d\d+": Idle(f"a draft has at most {MOST_DRAFT_TOKENS} tokens, so the default holds")}),
    _works("--spec-type N $SPEC_TYPE, --spec-default", {
        "|ngram[\\w-]*(,ngram[\\w-]*)*": LOOKUP,
        "(draft-)?mtp(,ngram[\\w-]*)*|(ngram[\\w-]*,)+draft-mtp": MTP,
        "none": NONE,
        "draft|draft-simple": Idle("-md alone decides whether a model drafts"),
        ".*": Refused(f"there is no such drafter. Use --draft {LOOKUP} or {MTP}, or -md with a smaller model"),
    }, means="--draft"),
    _idle("drafts never change a reply, and only --draft and --draft-tokens tune them", """
        -lcs --lookup-cache-static -lcd --lookup-cache-dynamic N, -devd --device-draft --spec-draft-device N,
        -Cd --cpu-mask-draft --spec-draft-cpu-mask -Crd --cpu-range-draft --spec-draft-cpu-range N,
        -Cbd --cpu-mask-batch-draft --spec-draft-cpu-mask-batch --cpu-strict-draft --spec-draft-cpu-strict N,
        -Crbd --cpu-range-batch-draft --spec-draft-cpu-range-batch N,
        --cpu-strict-batch-draft --spec-draft-cpu-strict-batch N,
        --prio-draft --spec-draft-prio --prio-batch-draft --spec-draft-prio-batch -cd --ctx-size-draft N,
        --poll-draft --spec-draft-poll --poll-batch-draft --spec-draft-poll-batch N,
        -ctkd --cache-type-k-draft --spec-draft-type-k N $SPEC_DRAFT_CACHE_TYPE_K,
        -ctvd --cache-type-v-draft --spec-draft-type-v N $SPEC_DRAFT_CACHE_TYPE_V,
        -otd --override-tensor-draft --spec-draft-override-tensor N, --spec-draft-n-ubatch N $SPEC_DRAFT_N_UBATCH,
        -cmoed --cpu-moe-draft --spec-draft-cpu-moe $SPEC_DRAFT_CPU_MOE, --spec-draft-sampling N $SPEC_DRAFT_SAMPLING,
        -ncmoed --n-cpu-moe-draft --spec-draft-ncmoe --spec-draft-n-cpu-moe N $SPEC_DRAFT_N_CPU_MOE,
        -ngld --gpu-layers-draft --n-gpu-layers-draft --spec-draft-ngl N $N_GPU_LAYERS_DRAFT,
        --draft-min --draft-n-min --spec-draft-n-min N $SPEC_DRAFT_N_MIN $DRAFT_MIN,
        --draft-p-split --spec-draft-p-split N $SPEC_DRAFT_P_SPLIT,
        --draft-p-min --spec-draft-p-min N $SPEC_DRAFT_P_MIN,
        --spec-draft-backend-sampling --no-spec-draft-backend-sampling
            $SPEC_DRAFT_BACKEND_SAMPLING $NO_SPEC_DRAFT_BACKEND_SAMPLING,
        --spec-ngram-size-n --spec-ngram-size-m --spec-ngram-min-hits N,
        --spec-ngram-mod-n-min --spec-ngram-mod-n-max --spec-ngram-mod-n-match N,
        --spec-ngram-simple-size-n --spec-ngram-simple-size-m --spec-ngram-simple-min-hits N,
        --spec-ngram-map-k-size-n --spec-ngram-map-k-size-m --spec-ngram-map-k-min-hits N,
        --spec-ngram-map-k4v-size-n --spec-ngram-map-k4v-size-m --spec-ngram-map-k4v-min-hits N"""),
    _refused("only real guesses are accepted. Measure with --draft",
        "--spec-synth-len N $SPEC_SYNTH_LEN, --spec-synth-rates N $SPEC_SYNTH_RATES"),
    _idle("the context is never shifted", "--no-context-shift $NO_CONTEXT_SHIFT, --keep N"),
    _refused("a reply ends when the context is full. Raise -c", "--context-shift $CONTEXT_SHIFT"),
    _idle("Jinja templating is always on", "--jinja $JINJA"),
    _refused("templates are Jinja, and none is built in. Put one in a file, for --chat-template-file",
        "--no-jinja $NO_JINJA, --chat-template N $CHAT_TEMPLATE"),
    _works("--chat-template-kwargs N $CHAT_TEMPLATE_KWARGS, --reasoning-budget N $THINK_BUDGET"),
    _works("--reasoning -rea [on] $REASONING", {f"{AUTO}|default": None, f"{TRUE}|": "on", FALSE: "off"}),
    _works("--reasoning-effort N $REASONING_EFFORT", {"default|auto": None}),
    _refused("the template decides. Set its own variable for that with --chat-template-kwargs",
        "--reasoning-preserve --no-reasoning-preserve $REASONING_PRESERVE $NO_REASONING_PRESERVE"),
    _refused("thinking is closed with no added words. Leave it out",
        "--reasoning-budget-message N $THINK_BUDGET_MESSAGE", {"-1|": _DEFAULT}),
    _refused("`run` prints thinking as it is written. Turn it off with --reasoning off",
        "--reasoning-format N $THINK", {"auto|none": _DEFAULT}),
    _refused("chat replies are parsed. See --reasoning-format, or use /apply-template and /completion",
        "--skip-chat-parsing $SKIP_CHAT_PARSING"),
    _idle("the server always parses chat replies", "--no-skip-chat-parsing $NO_SKIP_CHAT_PARSING"),
    _refused("control tokens are never printed. In Python, decode a reply's `tokens`", "-sp --special"),
    _works("--mmproj -mm N $MMPROJ, --no-mmproj --no-mmproj-auto $NO_MMPROJ_AUTO"),
    _works("--mmproj-auto $MMPROJ_AUTO", {"": None}, means="--vision"),
    _refused("a projector is a file, or comes from the Hugging Face hub. Download it, and give it to --mmproj",
        "-mmu --mmproj-url N $MMPROJ_URL"),
    _refused("only text and images are read. Leave it out", "--audio --video N"),
    _refused("a request never names a file. Send images as data: URLs", "--media-path N"),
    _idle("the plan places the projector, and -ot pins its weights", """-mmdev --mmproj-device N,
        --mmproj-offload --no-mmproj-offload $MMPROJ_OFFLOAD $NO_MMPROJ_OFFLOAD"""),
    _idle("the projector decides the least that an image takes, and encodes one at a time",
        "--image-min-tokens N $IMAGE_MIN_TOKENS, --mtmd-batch-max-tokens N $MTMD_BATCH_MAX_TOKENS"),
    _works("--image-max-tokens N $IMAGE_MAX_TOKENS", _UNSET),
    _idle("no video is read, and nothing is fetched", """--video-fps N $VIDEO_FPS,
        --video-timestamp-interval N $VIDEO_TIMESTAMP_INTERVAL, --video-ffmpeg-dir N $VIDEO_FFMPEG_DIR,
        --media-allow-private-urls $MEDIA_ALLOW_PRIVATE_URLS"""),
]  # fmt: skip

_RUN = [
    _works("""--prompt -p N, --file -f N, --system-prompt -sys N, --system-prompt-file -sysf N, --escape -e,
        --no-escape, --parse-special, --no-parse-special, --raw -no-cnv --no-conversation, --single-turn -st,
        --conversation -cnv -i --interactive -if --interactive-first, --image N"""),
    _idle("stdout gets only the reply", "--no-display-prompt"),
    _works("--prompt-cache N", {".*": _folder_unless_a_session}),
    _idle("a prompt cache always keeps replies too", "--prompt-cache-all"),
    _idle("a prompt cache is still added to, and what it holds is never rewritten", "--prompt-cache-ro"),
    _refused("stdout gets only the reply. Print the prompt first, with echo or cat", "--display-prompt"),
    _refused("a prompt is text. Give it with -f or a pipe", "-bf --binary-file N"),
    _refused("Enter sends a message. Begin a new line with Alt-Enter", "-mli --multiline-input"),
    _refused("the chat template frames each turn. Write your own for --chat-template-file",
        "--in-prefix --in-suffix N", {"": _OFF}),
    _refused("the chat template places BOS. Write your own for --chat-template-file", "--in-prefix-bos"),
    _refused("there is no Self-Extend. Use --rope-scaling yarn", "-gan --grp-attn-n N $GRP_ATTN_N", {"1": _OFF}),
    _idle("Self-Extend is always off", "-gaw --grp-attn-w N $GRP_ATTN_W"),
    _refused("`run` loads the model itself. Call a server with an OpenAI client", "--server-base N"),
    _refused("results go to stdout. Keep them with > FILE", "-o --output --output-file N"),
]  # fmt: skip

_SERVE = [  # `server/settings.py` reads the variables that hold keys
    _works("--port N $PORT, --alias -a N $ALIAS, --timeout -to N $TIMEOUT, --api-key N, --api-key-file N"),
    _works("--reasoning-format N $THINK, --spm-infill"),
    _works("--ui --webui $UI $WEBUI, --no-ui --no-webui $NO_UI $NO_WEBUI"),
    _works("--host N $HOST", {r".*,.*|.*\.sock": Refused("the server has one TCP address. Use 0.0.0.0 for all")}),
    _works("--cors-origins N $CORS_ORIGINS", {"localhost": Idle("other pages are kept out by default")}),
    _idle("continuous batching is always on",
        "-cb --cont-batching -nocb --no-cont-batching $CONT_BATCHING $NO_CONT_BATCHING"),
    _idle("the server's /metrics is always on", "--metrics $ENDPOINT_METRICS"),
    _idle("the server has no such setting, and replies are the same without it", """--threads-http N $THREADS_HTTP,
        --sse-ping-interval N $SSE_PING_INTERVAL, --tags N $TAGS"""),
    _idle("what it turns off or tunes is not there",
        """--no-slots $NO_ENDPOINT_SLOTS,
        --ui-config --webui-config N $UI_CONFIG, --ui-config-file --webui-config-file N $UI_CONFIG_FILE,
        --no-ui-mcp-proxy --no-webui-mcp-proxy $NO_UI_MCP_PROXY, -no-ag --no-agent $NO_AGENT,
        --ui-mcp-proxy-allow-private-urls $UI_MCP_PROXY_ALLOW_PRIVATE_URLS, --tools-runtime N $TOOLS_RUNTIME,
        --allow-unauthenticated-tools $ALLOW_UNAUTHENTICATED_TOOLS, --no-cors-credentials $NO_CORS_CREDENTIALS"""),
    _works("""--models-dir N $MODELS_DIR, --models-max N $MODELS_MAX, --idle-seconds --sleep-idle-seconds N,
        --models-memory-margin N $MODELS_MEMORY_MARGIN"""),
    _idle("a request always loads its model, and there is no other way to load one",
        "--models-autoload --no-models-autoload $MODELS_AUTOLOAD $NO_MODELS_AUTOLOAD"),
    _idle("only a request's continue_final_message continues a message",
        "--no-prefill-assistant $NO_PREFILL_ASSISTANT"),
    _refused("send continue_final_message with each request", "--prefill-assistant $PREFILL_ASSISTANT"),
    _refused("the server speaks plain HTTP. Put a reverse proxy with TLS, such as nginx or Caddy, in front of it",
        "--ssl-key-file N $SSL_KEY_FILE, --ssl-cert-file N $SSL_CERT_FILE"),
    _refused("the server has its own port and fixed routes. Put a reverse proxy in front of it", """
        --api-prefix N $API_PREFIX, --reuse-port $REUSE_PORT, --connect $CONNECT, --connect-code N $CONNECT_CODE"""),
    _refused("--cors-origins alone decides: its pages may GET and POST, with any header and no cookies", """
        --cors-methods N $CORS_METHODS, --cors-headers N $CORS_HEADERS, --cors-credentials $CORS_CREDENTIALS"""),
    _refused("only the built-in page is served. Point another chat app at /v1", "--path N $STATIC_PATH"),
    _refused("there is no such route. See /plan and /metrics",
        "--props $ENDPOINT_PROPS, --slots $ENDPOINT_SLOTS"),
    _refused("there are no save and restore calls. --prompt-cache FOLDER keeps prefixes on disk by itself",
        "--slot-save-path N $SLOT_SAVE_PATH"),
    _refused("the server runs no tools. Send `tools` with a request, and run its calls in the client", """
        --tools N $TOOLS, -ag --agent $AGENT, --ui-mcp-proxy --webui-mcp-proxy $UI_MCP_PROXY,
        --mcp-servers-config N $MCP_SERVERS_CONFIG, --mcp-servers-json N $MCP_SERVERS_JSON"""),
    _refused("give each model its options in a TOML file, with --config", "--models-preset N $MODELS_PRESET"),
    _refused("sequences share all of the context. Set -c and -np", "--kv-unified-per-slot N $KV_UNIFIED_PER_SLOT"),
    _refused("a request's embd_normalize chooses that", "--embd-normalize N", {"2": _DEFAULT}),
    _refused("there are no presets. Name the model with -hf", """--embd-gemma-default --fim-qwen-1.5b-default
        --fim-qwen-3b-default --fim-qwen-7b-default --fim-qwen-7b-spec --fim-qwen-14b-spec --fim-qwen-30b-default
        --gpt-oss-20b-default --gpt-oss-120b-default --vision-gemma-4b-default --vision-gemma-12b-default"""),
]  # fmt: skip

_EMBED = [
    _works("--file -f N"),
    _works("--embd-normalize N", {
        "2": None,
        "-1": "",
        ".*": Refused("a vector has the length 1, or with --no-normalize its own"),
    }, means="--no-normalize"),
    _refused("each line gets a JSON array. For a matrix, use -o FILE.npy", "--embd-output-format N"),
    _refused("a text is a line. Send others to the server's /v1/embeddings or /v1/rerank",
        "--embd-separator --cls-separator N"),
    _refused("the model decides what a token attends to. Leave it out", "--attention N"),
]  # fmt: skip

_EMBEDDERS = [
    _works("--pooling N $POOLING", {"rank": Idle("a reranker is known by its file")}),
    _idle("a model's file says what it is for, and --pooling makes an embedder of a chat model",
        "--embedding --embeddings $EMBEDDINGS, --rerank --reranking $RERANKING"),
]  # fmt: skip

_PERPLEXITY = [
    _works("--chunks N", {"-1": None}),
    _refused("compare two models in one run, with --against MODEL",
        "--kl-divergence, --kl-divergence-base --save-all-logits N"),
    _refused("chunks never overlap. Set their length with -c", "--ppl-stride N", {"0": _OFF}),
    _refused("for figures that a program reads, use --json", "--ppl-output-type N", {"0": _DEFAULT}),
    _refused("there are no task scores. `seamline perplexity` scores a text",
        """--hellaswag --winogrande --multiple-choice,
        --hellaswag-tasks --winogrande-tasks --multiple-choice-tasks N"""),
]  # fmt: skip

_BENCH = [
    _works("--n-prompt -p N, --n-gen -n N, --n-depth -d N, --repetitions -r N"),
    _works("-nkvo --no-kv-offload [on]", {FALSE: None}, means="--no-kv-offload"),
    _works("-ot --override-tensor N", {".*": lambda pins: re.sub(r"(=[\w:]+);", r"\1,", pins)},
        means="--override-tensor"),
    _idle("the plan decides how weights are read, stored and streamed",
        "-mmp --mmap -dio --direct-io --repack --no-host -nopo --no-op-offload [on]"),
    _idle("runs follow one another, and only the result is shown", "--delay N, --progress"),
    _refused("for figures that a program reads, use --json, which has keys of its own",
        "-o --output -oe --output-err --output-format N", {"md|none": Idle("the figures are lines of text on stdout")}),
    _refused("prefill and decode are timed apart. Use -p, -n and -d, and -np for several sequences",
        "-pg -npp -ntg -npl N, -pps -tgs"),
    _refused("only logits are timed. Use -p N -n 0", "-embd --embeddings [on]", {FALSE: _OFF}),
]  # fmt: skip

_OTHER_PROGRAMS = [
    _refused("no importance matrix is made. `seamline quantize` needs none", """--process-output --nextn --ppl --no-ppl
        --show-statistics, --in-file -ofreq --output-frequency --save-frequency --chunk --from-chunk N"""),
    _refused("it is llama-tokenize's. Use the server's /tokenize, or `seamline.load_tokenizer`",
        "--ids --stdin --no-bos --show-count"),
    _refused("it is llama-fit-params's. Use `seamline plan`", "-fitp --fit-print [on] $FIT_ESTIMATE"),
    _refused("it is for llama.cpp's debugging tools. Use `seamline check`, or `LLM.logits` and `LLM.read`",
        "--check --save-logits, --logits-output-dir --tensor-filter N"),
    _refused(f"it only downloads a drafter. Use --draft {MTP} or {LOOKUP}, or -md", "--mtp --dflash --eagle3"),
    _refused("it is for one of llama.cpp's examples. Use `seamline run`, or `LLM.generate_many` for many prompts",
        "--context-file --chunk-size --chunk-separator --junk --pos -ns --sequences N"),
    _refused("Seamline does not train, speak or diffuse. `seamline run` generates text, token by token", """
        -lr --learning-rate -lr-min --learning-rate-min -decay-epochs --learning-rate-decay-epochs -wd --weight-decay
        -val-split --val-split -epochs --epochs -opt --optimizer --positive-file --negative-file --pca-batch --pca-iter
        --method --tts-lang --tts-voice --tts-speaker-file --tts-speaker-text --diffusion-steps --diffusion-eps
        --diffusion-algorithm --diffusion-alg-temp --diffusion-block-length --diffusion-cfg-scale
        --diffusion-add-gumbel-noise N, --diffusion-visual"""),
]  # fmt: skip

# Of rows with the same spelling, the first that is for the command holds.
ROWS = [
    row
    for commands, lines in (
        (("serve", "embed"), _EMBEDDERS),
        (("bench",), _BENCH),
        (("run",), _RUN),
        (("serve",), _SERVE),
        (("perplexity",), _PERPLEXITY),
        (("embed",), _EMBED),
        (("run", "serve"), _SAMPLER + _REPLIES),
        (("run", "serve", "plan", "graph", "check", "perplexity", "bench", "embed"), _MODEL),
        ((), _OTHER_PROGRAMS),
    )
    for line in lines
    for row in read_rows(commands, *line)
]
SAMPLER_FLAGS = {row.target for line in _SAMPLER for row in read_rows((), *line)}


def rows_for(command: str) -> list[Row]:
    return sorted(ROWS, key=lambda row: command not in row.commands)


def spellings_of(flag: str) -> tuple[str, ...]:
    """A flag of ours, and llama.cpp's names for it."""
    return max((row.spellings for row in ROWS if flag == row.spellings[0] == row.target), key=len, default=(flag,))
