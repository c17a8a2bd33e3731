// The system prompt and sampling. A field's name is that of the request's field.

import { about } from "./api.js";
import * as chat from "./chat.js";
import { $ } from "./dom.js";

const form = $("settings").querySelector("form");
const fields = [...form.elements].filter(field => field.name);
const UNSET = { max_tokens: [-1, "no limit"], seed: [2 ** 32 - 1, "random"] };

function valueOf(field) {
  if (field.name === "system") return field.value;
  return field.type === "number" ? field.valueAsNumber : field.value === "true";
}

function keep() {
  const given = fields.filter(field => field.value && field.validity.valid);
  chat.configure({ settings: Object.fromEntries(given.map(field => [field.name, valueOf(field)])) });
}

$("open-settings").onclick = async () => {
  for (const field of fields) field.value = chat.conversation.settings[field.name] ?? "";
  $("settings").showModal();
  const props = await about($("model").value, "props").catch(() => null);
  for (const field of fields.filter(({ type }) => type === "number")) {
    const value = props?.default_generation_settings.params[field.name];
    const [unset, word] = UNSET[field.name] ?? [];
    field.placeholder = (value === unset ? word : value) ?? "";
  }
};
form.oninput = keep;
$("reset").onclick = () => {
  form.reset();
  keep();
};
