// Shows a growing text as Markdown, which the server renders. This is the only place where markup is parsed.

import { json } from "./api.js";
import { copyButton, element, sleep, update } from "./dom.js";

const LEAST_PAUSE = 80;
const PAUSE_PER_WORK = 8; // rendering takes its time from the model

export function markdownView(onChange) {
  const node = element("div", { className: "markdown" });
  let wanted = "", shown = "", isBusy = false;

  async function catchUp() {
    isBusy = true;
    while (shown !== wanted) {
      const start = performance.now();
      shown = wanted;
      update(node, await rendered(shown).catch(() => [plain(shown)]));
      onChange();
      await sleep(Math.min(LEAST_PAUSE + PAUSE_PER_WORK * (performance.now() - start), 100 + shown.length / 20));
    }
    isBusy = false;
  }

  function show(text) {
    if (!wanted && text) node.replaceChildren(plain(text));
    wanted = text;
    if (!isBusy) catchUp();
  }

  return { node, show };
}

const plain = text => element("p", { className: "plain" }, text);

async function rendered(text) {
  const { content } = element("template", { innerHTML: (await json("page/markdown", { text })).html });
  for (const code of content.querySelectorAll("pre > code")) {
    const language = element("span", {}, code.className.replace("language-", ""));
    const caption = element("figcaption", {}, language, copyButton("Copy code", () => code.textContent));
    const figure = element("figure", {}, caption);
    code.parentElement.replaceWith(figure);
    figure.append(element("pre", { tabIndex: 0 }, code));
  }
  return [...content.children];
}
