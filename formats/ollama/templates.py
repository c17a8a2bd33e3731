"""Chat templates for Ollama's files that have none, because Ollama keeps its own in Go. They know no tools."""

GEMMA3 = (
    "{{ bos_token }}{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}"
    "{% for m in (messages[1:] if system else messages) %}"
    "{{ '<start_of_turn>' + ('model' if m.role == 'assistant' else 'user') + '\n' }}"
    "{{ (system if loop.first else '') + m.content | trim + '<end_of_turn>\n' }}{% endfor %}"
    "{{ '<start_of_turn>model\n' if add_generation_prompt }}"
)
MISTRAL3 = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'system' %}[SYSTEM_PROMPT]{{ m.content }}[/SYSTEM_PROMPT]"
    "{% elif m.role == 'assistant' %}{{ m.content + eos_token }}"
    "{% else %}[INST]{{ m.content }}[/INST]{% endif %}{% endfor %}"
)
GPT_OSS = (
    "<|start|>system<|message|>You are ChatGPT, a large language model trained by OpenAI.\n"
    "Knowledge cutoff: 2024-06\nCurrent date: {{ strftime_now('%Y-%m-%d') }}\n\n"
    "Reasoning: {{ reasoning_effort | default('medium') }}\n\n"
    "# Valid channels: analysis, commentary, final. Channel must be included for every message.<|end|>"
    "{% for m in messages %}<|start|>"
    "{% if m.role in ('system', 'developer') %}developer<|message|># Instructions\n\n{{ m.content + '\n\n' }}"
    "{% elif m.role == 'assistant' %}assistant<|channel|>final<|message|>{{ m.content }}"
    "{% else %}user<|message|>{{ m.content }}{% endif %}<|end|>{% endfor %}"
    "{{ '<|start|>assistant' if add_generation_prompt }}"
)
"""The model was trained with this system message."""


def gemma4(*, always_opens_thought: bool) -> str:
    """The larger sizes begin a reply with a thought, unless they find an empty one."""
    reply = "<|turn>model\n" + "<|channel>thought\n<channel|>" * always_opens_thought
    return (
        "{{ bos_token }}{% for m in messages %}"
        "{{ '<|turn>' + ('model' if m.role == 'assistant' else m.role) + '\n' + m.content | trim + '<turn|>\n' }}"
        "{% endfor %}{{ '" + reply + "' if add_generation_prompt }}"
    )
