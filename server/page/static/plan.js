// The second tab: the chosen model's plan, and the memory that is held now.

import { about, json } from "./api.js";
import { $, element, rate, update } from "./dom.js";

const PARTS = ["weights", "cache", "compute"];

const count = number => number.toLocaleString("en");
const size = bytes => (bytes < 2 ** 30 ? `${(bytes / 2 ** 20).toFixed(1)} MiB` : `${(bytes / 2 ** 30).toFixed(2)} GiB`);
const sum = numbers => numbers.reduce((total, number) => total + number, 0);
const quiet = text => element("span", { className: "quiet" }, text);
const card = (title, ...children) => element("section", { className: "card" }, element("h3", {}, title), ...children);
const notes = (title, lines) => lines.length && card(title, element("ul", {}, ...lines.map(line => element("li", {}, line))));

function table(heads, rows) {
  const row = (tag, cells) => element("tr", {}, ...cells.map(cell => element(tag, {}, String(cell))));
  return element("table", {}, row("th", heads), ...rows.map(cells => row("td", cells)));
}

function figure(label, value, unit) {
  return element("div", {}, element("dt", {}, label), element("dd", {}, value, " ", unit && quiet(unit)));
}

/** `parts` are bytes by kind. The bar is as wide as the budget, which is null if it is unknown. */
function device(name, parts, used, budget) {
  const kinds = Object.keys(parts).filter(kind => parts[kind]);
  const segments = kinds.map(kind => {
    const segment = element("i", { className: kind });
    segment.style.width = `${(100 * parts[kind]) / Math.max(budget ?? 0, used)}%`;
    return segment;
  });
  const key = kind => element("span", {}, element("i", { className: kind }), `${kind} ${size(parts[kind])}`);
  return element("div", { className: "device" },
    element("p", {}, element("b", {}, name), quiet(budget ? `${size(used)} of ${size(budget)}` : size(used))),
    element("div", { className: "bar" }, ...segments),
    element("div", { className: "keys" }, ...kinds.map(key)));
}

function planned(model, plan) {
  const { estimate } = plan;
  const devices = plan.devices.map(each => {
    const parts = Object.fromEntries([...PARTS, "reserve"].map(kind => [kind, each[kind]]));
    return device(`${each.name}, ${each.layers} layers`, parts, sum(Object.values(parts)), each.budget);
  });
  const splits = Object.entries(plan.phases).flatMap(([phase, { splits }]) =>
    splits.map(split => [phase, split.device, [...new Set(split.layers)].join("–") || "–", split.reason]));
  return [
    element("h2", {}, model, " ", element("span", { className: plan.fits ? "good" : "bad" }, plan.fits ? "fits" : "does not fit")),
    element("dl", {},
      figure("Architecture", plan.architecture),
      figure("Context", count(plan.context), "tokens"),
      estimate && figure("Estimated prefill", rate(estimate.prefill_tps), "tokens/s"),
      estimate && figure("Estimated decode", rate(estimate.decode_tps), "tokens/s")),
    element("p", { className: "quiet" }, estimate ? "Estimates are for an empty context." : `No estimate of speed: ${plan.no_estimate}.`),
    notes("Faster", plan.hints),
    notes("What would fit", plan.remedies),
    notes("Warnings", plan.warnings),
    card("Planned memory", ...devices),
    notes("Choices", plan.choices),
    card("Splits", table(["Phase", "Device", "Layers", "Reason"], splits)),
  ];
}

function held({ devices, models }) {
  const bars = devices.map(({ name, held, budget }) => {
    const parts = PARTS.map(kind => [kind, sum(models.map(model => model.memory[name]?.[kind] ?? 0))]);
    return device(name, Object.fromEntries(parts), held, budget);
  });
  const rows = models.map(({ id, memory, requests, cache_pages, cache_pages_free }) => [
    id,
    size(sum(Object.values(memory).flatMap(parts => PARTS.map(kind => parts[kind])))),
    requests,
    cache_pages ? `${Math.ceil(100 * (1 - cache_pages_free / cache_pages))}%` : "–",
  ]);
  const loaded = rows.length ? table(["Loaded", "Holds", "Requests", "Cache in use"], rows) : quiet("No model is loaded.");
  return [element("h2", {}, "Memory now"), element("section", { className: "card" }, ...bars, loaded)];
}

const problem = error => [element("p", { className: "problem" }, error.message)];

export async function showPlan(model) {
  if ($("planned").dataset.model !== model) update($("planned"), [element("p", { className: "quiet" }, "Planning…")]);
  $("planned").dataset.model = model;
  const nodes = await about(model, "plan").then(plan => planned(model, plan)).catch(problem);
  if ($("planned").dataset.model === model) update($("planned"), nodes.filter(Boolean));
}

export async function showMemory() {
  update($("memory"), await json("memory").then(held).catch(problem));
}
