"use strict";
const REFRESH_MS = 1000, ROWS_SHOWN = 50;
// The sources of a prompt's tokens, from the bottom of a bar up. The first three are this server's own.
const SOURCES = {
  shared_opening: "shared openings", arranging_gain: "gained by arranging", blend_gain: "moved",
  own_prefix: "tenants' own prefixes", computed: "computed",
};
const find = selector => document.querySelector(selector);
const number = count => count.toLocaleString("en");
const percent = (part, whole) => whole ? `${(100 * part / whole).toFixed(1)}%` : "none yet";
const money = sum => sum.toLocaleString("en", Math.abs(sum) < 1 ? {maximumSignificantDigits: 2} : {minimumFractionDigits: 2, maximumFractionDigits: 2});
const clock = seconds => new Date(1000 * seconds).toLocaleTimeString([], {hour: "2-digit", minute: "2-digit"});
const shown = new Map();
let key = "", timer, isGateway = true;

// Names and nominees are users' text: they only ever become text nodes.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Redrawing what is the same would end a selection, a tooltip or a click.
function hasChanged(part, data) {
  const before = shown.get(part);
  return shown.set(part, JSON.stringify(data)).get(part) !== before;
}

function bytes(count) {
  const [unit, size] = count >= 2 ** 30 ? ["GiB", 2 ** 30] : ["MiB", 2 ** 20];
  return `${(count / size).toFixed(1)} ${unit}`;
}

// Relative, so that it works under a proxy's prefix.
const call = (path, method = "GET") => fetch(path, {method, headers: key ? {Authorization: `Bearer ${key}`} : {}});

function fillTable(table, columns, rows) {
  if (!hasChanged(table.id, [Object.keys(columns), rows])) return;
  const entries = Object.entries(columns), isFigure = read => /^-?[\d.,]+%?$/.test(read(rows[0])) && read !== entries[0][1];
  const cell = (tag, value, read) => element(tag, {className: isFigure(read) ? "n" : ""}, typeof value === "number" ? number(value) : value);
  if (!rows.length) return table.replaceChildren(element("tr", {}, element("td", {className: "muted"}, "None yet.")));
  table.replaceChildren(
    element("tr", {}, ...entries.map(([heading, read]) => cell("th", heading, read))),
    ...rows.map(row => element("tr", {}, ...entries.map(([, read]) => cell("td", read(row), read)))));
}

function showProblems(problems) {
  if (!hasChanged("faults", problems)) return;
  find("#faults").hidden = !problems.length;
  find("#faults").replaceChildren(...problems.map(({subject, message, remedy}) =>
    element("li", {}, element("b", {}, `${subject} ${message}.`), element("p", {}, remedy))));
}

const ownSaving = row => row.shared_opening_tokens + row.arranging_gain_tokens + row.blend_gain_tokens;

function showSavings({totals, savings}, generates) {
  const cards = generates ? {
    "of prompt tokens saved by this server": percent(ownSaving(totals), totals.prompt_tokens),
    [`tokens saved, net of ${number(savings.built_tokens)} spent on builds`]: number(savings.saved_tokens),
    ...savings.money !== null && {"saved, in the currency of the set price": money(savings.money)},
    "of KV spared now": savings.kv_bytes === null ? `${number(savings.kv_tokens)} tokens` : bytes(savings.kv_bytes),
    "replies": number(totals.replies),
  } : {
    "of planned tokens matched": percent(totals.matched_tokens, totals.planned_tokens),
    "tokens matched": number(totals.matched_tokens),
    "plans": number(totals.plans),
  };
  if (hasChanged("savings", cards)) find("#savings").replaceChildren(
    ...Object.entries(cards).map(([label, value]) => element("div", {}, element("b", {}, value), label)));
  find("#split").hidden = !totals.prompt_tokens;
  if (totals.prompt_tokens) showSources(totals), showHistory(savings.history);
}

function showSources(totals) {
  const counts = Object.fromEntries(Object.keys(SOURCES).map(source => [source, totals[`${source}_tokens`]]));
  counts.computed = totals.prompt_tokens - totals.cached_tokens;  // Without what blend computes twice.
  if (!hasChanged("sources", counts)) return;
  const parts = Object.entries(counts);
  find("#sources").replaceChildren(...parts.map(([source, count]) => element("i", {className: source, style: `flex: ${count}`})));
  find("#legend").replaceChildren(...parts.map(([source, count]) => element("span", {},
    element("i", {className: source}), `${SOURCES[source]}: ${number(count)} (${percent(count, totals.prompt_tokens)})`)));
}

function showHistory(history) {
  if (!hasChanged("history", history)) return;
  const sources = Object.keys(SOURCES), total = bar => sources.reduce((sum, source) => sum + bar[source], 0);
  const most = Math.max(...history.map(total), 1), minutes = (history[1].at - history[0].at) / 60;
  find("#history").replaceChildren(...history.map(bar => element("div",
    {title: [clock(bar.at), ...sources.map(source => `${SOURCES[source]}: ${number(bar[source])}`)].join("\n")},
    ...sources.map(source => element("i", {className: source, style: `height: ${100 * bar[source] / most}%`})))));
  find("#axis").replaceChildren(...[
    clock(history[0].at), `prompt tokens ${minutes === 1 ? "a minute" : `in ${minutes} minutes`}, up to ${number(most)}`, "now",
  ].map(words => element("span", {}, words)));
}

function decision(nominee, action, label) {
  const onclick = async () => {
    const response = await call(`v1/nominations/${nominee.id}/${action}`, "POST");
    find("#refusal").textContent = response.ok ? "" : (await response.json()).error.message;
    refresh();
  };
  return element("button", {onclick, className: action}, label);
}

// What must be read before publishing starts open: the difference, or else the text.
function nomineeCard(nominee) {
  const folded = (title, ...content) => {
    const id = `${title}-${nominee.id}`, open = document.getElementById(id)?.open ?? (title === "Difference" || !nominee.difference);
    return element("details", {id, open}, element("summary", {}, title), element("pre", {}, ...content));
  };
  const marks = {"+": "ins", "-": "del"};
  return element("article", {},
    element("h3", {}, nominee.name ?? "", " ", element("span", {className: "muted"}, nominee.id.slice(0, 12))),
    element("p", {}, `${number(nominee.tenants)} tenants have sent its ${number(nominee.tokens)} tokens. `,
      `With arranging, it saves a new tenant up to ${number(nominee.saved_tokens)} tokens. `,
      `Without, a request shares only its first ${number(nominee.unarranged_tokens)}.`),
    ...nominee.sensitive.map(({kind, before, offending, after}) => element("p", {className: "warning"},
      `It may hold ${kind}: `, element("code", {}, before, element("mark", {}, offending), after))),
    ...nominee.difference ? [folded("Difference",
      ...nominee.difference.split("\n").map(line => element(marks[line[0]] ?? "span", {}, `${line}\n`)))] : [],
    folded("Text", nominee.text ?? ""),
    decision(nominee, "approve", "Publish for all tenants"), " ", decision(nominee, "reject", "Reject"));
}

async function showNominations(revision) {
  if (shown.get("nominations") === revision) return;
  const response = await call("v1/nominations?status=all");
  if (!response.ok) return;
  const {data} = await response.json();
  shown.set("nominations", revision);
  const decided = data.filter(nominee => nominee.status !== "pending").slice(0, ROWS_SHOWN);
  find("#nominations").hidden = !data.length;
  find("#pending").replaceChildren(...data.filter(each => each.status === "pending").map(nomineeCard));
  find("#decided").hidden = !decided.length;
  fillTable(find("#decided"), {
    "nominee": n => `${n.name ?? ""} ${n.id.slice(0, 12)}`, "status": n => n.status, "": n => decision(n, "undo", "Undo"),
    "since": n => new Date(1000 * n.changed_at).toLocaleString(), "tokens": n => n.tokens,
  }, decided);
}

function showMemory(memory) {
  find("#memory").hidden = !memory;
  if (!memory) return;
  for (const [part, tokens] of [["cached", memory.cached_tokens], ["in-use", memory.in_use_tokens], ["free", memory.free_tokens]]) {
    find(`#${part}`).textContent = `${number(tokens)} tokens ${part.replace("-", " ")} (${bytes(tokens * memory.bytes_per_token)})`;
    if (part !== "free") find(`#pool .${part}`).style.width = percent(tokens, memory.capacity_tokens);
  }
}

function showSharing(warming) {
  find("#sharing").hidden = !warming.length;
  fillTable(find("#replicas"), {
    "replica": w => w.url, "model": w => w.model, "chunks held": w => w.chunks.held ?? 0,
    "waiting": w => w.chunks.waiting ?? 0, "without room": w => w.chunks.full ?? 0, "blocks pinned": w => w.pinned_blocks,
    "budget": w => w.budget_blocks, "in host memory": w => w.host_blocks,
  }, warming);
}

function showBlend(blend) {
  find("#blend").hidden = !blend;
  if (!blend) return;
  find("#calibration").textContent = [
    `The tolerance is ${blend.tolerance}.`,
    blend.is_calibrated ? `The model is calibrated, with a scale of ${blend.scale.toPrecision(3)}.` : "The model has no calibration, so blend is cautious.",
    blend.spot_checks ? `Spot checks measure ${percent(blend.spot_checks, 1)} of blended requests.` : "Spot checks are off.",
  ].join(" ");
  find("#checks").hidden = !blend.spot_checks;
  fillTable(find("#checks"), {
    "tenant": t => t.name, "checks": t => t.checks, "mean measured KL": t => t.measured_kl.toFixed(4),
    "held to": t => t.tolerance ? String(t.tolerance) : "exact",
  }, blend.tenants.sort((a, b) => b.measured_kl - a.measured_kl).slice(0, ROWS_SHOWN));
}

function show(stats) {
  const generates = Boolean(stats.memory || isGateway);
  find("#summary").textContent = `${stats.model} · under way: ${number(stats.queued)} · chunks: ${number(stats.chunk_count)}`;
  showProblems(stats.problems);
  showSavings(stats, generates);
  showMemory(stats.memory);
  showBlend(stats.blend);
  find("#hit-rates").hidden = !stats.families.length;
  fillTable(find("#families"), {
    "opening": f => f.name ?? "", "ID": f => f.id.slice(0, 12), "requests": f => f.requests,
    "matched": f => percent(f.matched, 1), "cached": f => percent(f.cached, 1),
  }, stats.families);
  // A gateway reuses only openings, so a match further in would credit a chunk with nothing that it saves.
  fillTable(find("#chunks"), {
    "name": c => c.name ?? "", "ID": c => c.id.slice(0, 12), "scope": c => c.scope, ...stats.memory && {"pinned": c => c.pinned ? "yes" : ""},
    "characters": c => c.characters, ...generates && {"tokens saved as an opening": c => c.saved_tokens},
    ...!isGateway && {"tokens matched": c => c.matched_tokens},
  }, stats.top_chunks);
  const load = t => t.prompt_tokens + t.planned_tokens;
  fillTable(find("#tenants"), {
    "tenant": t => t.name,
    ...generates ? {
      "replies": t => t.replies, "prompt tokens": t => t.prompt_tokens, "own prefix": t => t.own_prefix_tokens,
      "saved by this server": ownSaving, "generated": t => t.generated_tokens, ...stats.memory && {"KV tokens": t => t.kv_tokens},
    } : {"plans": t => t.plans, "planned tokens": t => t.planned_tokens, "matched": t => t.matched_tokens},
  }, stats.tenants.sort((a, b) => load(b) - load(a)).slice(0, ROWS_SHOWN));
}

async function refresh() {
  let locked = false;
  try {
    const response = await call("admin/stats");
    const body = await response.json();
    if (response.ok && isGateway) {
      const fleet = await call("admin/fleet");
      isGateway = fleet.status !== 404;
      if (fleet.ok) showSharing((await fleet.json()).warming);
    }
    locked = [401, 403].includes(response.status);
    find("#login").hidden = !locked;
    find("main").hidden = !response.ok;
    find("#problem").textContent = response.ok || (response.status === 401 && !key) ? "" : body.error.message;
    if (response.ok) show(body), await showNominations(body.nominations);
  } catch {
    find("#problem").textContent = "The server does not answer.";
  }
  clearTimeout(timer);
  if (!locked) timer = setTimeout(refresh, REFRESH_MS);
}

find("#login").addEventListener("submit", event => {
  event.preventDefault();
  key = encodeURIComponent(find("#key").value.trim());
  find("#key").value = "";
  refresh();
});
refresh();
