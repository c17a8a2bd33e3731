// How one message looks.

import { button, copyButton, element, rate, submitOnEnter } from "./dom.js";
import { thumbnail } from "./images.js";
import { markdownView } from "./markdown.js";

const ENDINGS = { length: "Cut off at the token limit", stopped: "Stopped", unfinished: "Interrupted" };

export function questionView(message, resend) {
  const edit = button("Edit", beginEditing, { className: "rewrites" });
  const pictures = message.images?.length ? [element("div", { className: "images" }, ...message.images.map(thumbnail))] : [];
  const parts = [
    ...pictures,
    element("p", { className: "plain", hidden: !message.content }, message.content),
    element("footer", {}, copyButton("Copy message", () => message.content), edit),
  ];
  const node = element("article", { className: "user", ariaLabel: "You" }, ...parts);

  function beginEditing() {
    const field = element("textarea", { value: message.content, ariaLabel: "Edited message" });
    const submit = () => (field.value.trim() || pictures.length) && resend(field.value, cancel);
    const send = button("Send again", submit, { className: "primary rewrites" });
    submitOnEnter(field, submit);
    field.addEventListener("keydown", event => event.key === "Escape" && !event.isComposing && cancel());
    node.replaceChildren(...pictures, field, element("footer", {}, button("Cancel", cancel), send));
    field.focus();
  }

  function cancel() {
    node.replaceChildren(...parts);
    edit.focus();
  }

  return { node };
}

export function replyView(message, retry, onChange) {
  const [summary, thought] = [element("summary"), element("p", { className: "plain" })];
  const thinking = element("details", {}, summary, thought);
  const content = markdownView(onChange);
  const facts = element("span", { className: "facts" });
  const actions = [copyButton("Copy reply", () => message.content), button("Retry", retry, { className: "rewrites" })];
  const footer = element("footer", {}, ...actions, facts);
  const node = element("article", { className: "assistant", ariaLabel: "Reply" }, thinking, content.node, footer);
  let frame = null;

  /** Tokens can come faster than frames. */
  function grow() {
    frame ??= requestAnimationFrame(() => refresh(true));
  }

  function refresh(isLive) {
    cancelAnimationFrame(frame);
    frame = null;
    node.ariaBusy = isLive;
    thinking.hidden = !message.reasoning_content;
    summary.textContent = isLive && !message.content ? "Thinking…" : "Thinking";
    thought.textContent = String(message.reasoning_content ?? "").trim();
    content.show(message.content);
    footer.hidden = isLive;
    facts.textContent = factsOf(message).filter(Boolean).join(" · ");
    onChange();
  }

  refresh(false);
  return { node, refresh, grow };
}

function factsOf({ model, timings, finish_reason }) {
  const { predicted_n, predicted_per_second, prompt_per_second } = timings ?? {};
  return [
    ENDINGS[finish_reason],
    model,
    predicted_n && `${predicted_n} ${predicted_n === 1 ? "token" : "tokens"}`,
    predicted_per_second && `${rate(predicted_per_second)} tokens/s`,
    prompt_per_second && `prompt ${rate(prompt_per_second)} tokens/s`,
  ];
}
