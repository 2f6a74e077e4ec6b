"use strict";
const $ = (id) => document.getElementById(id);
const { methods, paper, episodes, images, caption, reliance } = JSON.parse($("data").textContent);
const COLOURS = ["#3b78c4", "#e6842a", "#1a9850", "#d6402f", "#8c62c4", "#8c6d4b", "#d45fb0", "#777"];
const AGGREGATES = ["paraphrastic", "behaviour", "total"];
const MOST_LISTED = 2000;
const own = (object, key) => (Object.hasOwn(object, key) ? object[key] : undefined);
const percent = (share) => (100 * share).toFixed(0);
const { measure } = methods[0], hasSuccess = measure === "success";
const rounded = (number) => String(+number.toPrecision(4));
const brief = (number) => (String(number).length > 7 ? number.toExponential() : String(number));
const isMixed = !hasSuccess && methods.some((method) => Object.values(method.scores).some((score) => score.measure === "success"));
const shown = (number, its) => (its === "success" ? percent(number) + (isMixed ? "%" : "") : rounded(number));
const signed = (gap, its) => (gap > 0 ? "+" : "") + (its === "success" ? (100 * gap).toFixed(1) : rounded(gap));
const total = (episode) => episode.rewards.reduce((sum, reward) => sum + reward, 0);
const distinct = (values) => [...new Set(values)];
const outcome = (episode) => (episode.success ? "success" : episode.cause ?? `return ${rounded(total(episode))}`);

// Children that are strings become text nodes, so nothing from a result is ever read as markup.
function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shape(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

const heading = (...names) => make("tr", {}, ...names.map((name) => make("th", {}, name)));
const button = (onclick, ...children) => make("button", { className: "plain", onclick }, ...children);

function intervalBar(score, published) {
  const x = (share) => 6 + 200 * share;
  const bar = shape("svg", { width: 212, height: 12 });
  bar.append(shape("line", { x1: x(0), x2: x(1), y1: 6, y2: 6, stroke: "#8884" }));
  if (score) {
    const [low, high] = score.ci95.map(x);
    bar.append(shape("rect", { x: low, width: high - low, y: 3, height: 6, fill: COLOURS[0], opacity: 0.35 }));
    bar.append(shape("circle", { cx: x(score.success), cy: 6, r: 4, fill: COLOURS[0] }));
  }
  if (published !== undefined) bar.append(shape("rect", { x: x(published / 100) - 1, width: 2, height: 12, fill: "#888" }));
  return bar;
}

function figure(score, format, className = "") {
  if (!score) return make("td", {});
  const interval = make("small", {}, ` ${score.ci95.map((end) => format(end, score.measure)).join(" to ")}`);
  const spread = score.seed_sd == null ? "" : ` ± ${shown(score.seed_sd, score.measure)}`;
  return make("td", { className, title: `${score.episodes} episodes` }, format(score[score.measure], score.measure) + spread, interval);
}

const onlyWithSuccess = (...items) => (hasSuccess ? items : []);
const efficiency = (score) => onlyWithSuccess(make("td", { className: "faint" }, score?.efficiency?.toFixed(2) ?? ""));

function difference(gap) {
  return figure(gap, signed, gap?.ci95[0] > 0 ? "good" : gap?.ci95[1] < 0 ? "bad" : "");
}

function randomPlay(split) {
  const score = own(methods[0].random_play, split), its = own(methods[0].scores, split)?.measure;
  return score && { ...score, measure: its, ci95: its === "success" ? score.ci95 : score.return_ci95 };
}

function showScores() {
  const [first, ...others] = methods;
  const rows = distinct(methods.flatMap((method) => Object.keys(method.scores)));
  rows.sort((a, b) => AGGREGATES.indexOf(a) - AGGREGATES.indexOf(b));
  const named = (name) => [name, ...onlyWithSuccess("efficiency")];
  const columns = others.length ? [...named(first.name), ...others.flatMap((m) => [...named(m.name), "difference"])] : [...named(isMixed ? "score" : measure), ...onlyWithSuccess("")];
  const hasRandom = rows.some(randomPlay);
  $("scores").append(heading("split", "episodes", ...columns, ...(hasRandom ? ["random play"] : []), ...(paper ? ["paper"] : [])));
  for (const name of rows) {
    const score = own(first.scores, name), published = own(paper ?? {}, name);
    const cells = others.length
      ? others.flatMap((m) => [figure(own(m.scores, name), shown), ...efficiency(own(m.scores, name)), difference(own(m.differences, name))])
      : hasSuccess ? [make("td", {}, intervalBar(score, published))] : [];
    $("scores").append(make("tr", { className: AGGREGATES.includes(name) ? "aggregate" : "" },
      make("td", {}, name), make("td", { className: "faint" }, score?.episodes ?? ""), figure(score, shown), ...efficiency(score),
      ...cells, ...(hasRandom ? [figure(randomPlay(name), shown, "faint")] : []), ...(paper ? [make("td", { className: "faint" }, published ?? "")] : [])));
  }
  if (!paper) $("paper").remove();
  if (!hasSuccess) [$("measure").textContent, $("units").textContent] = [isMixed ? "Success in percent, or return" : "Return", "With"];
  if (paper) $("ticks").hidden = others.length > 0;
  $("pairing").hidden = !others.length && first.seeds < 2;
  $("title").textContent = others.length ? `${methods.length} methods compared` : first.name;
  for (const { name, notes, seed_totals: totals } of methods) {
    const seeds = totals.length > 1 ? ` Totals by seed: ${totals.map((t) => (100 * t).toFixed(1)).join(", ")}.` : "";
    $("notes").append(make("div", {}, make("b", {}, others.length ? `${name}: ` : ""), notes.join(" ") + seeds));
  }
}

// Multiples of 1, 2 or 5 times a power of ten, from `low` or below to `high` or above.
function ticks(low, high, most) {
  const rough = (high - low || Math.abs(high) || 1) / most, power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * (1 - 1e-9));
  const first = Math.floor(low / step + 1e-9), last = Math.max(Math.ceil(high / step - 1e-9), first + 1);
  return Array.from({ length: last - first + 1 }, (_, n) => +((first + n) * step).toPrecision(12));
}

// `curves` has one for each method: steps, with the mean, the lowest and the highest of its seeds.
function chart(svg, curves, title, { ends = [], label = brief, atRandom } = {}) {
  const [, , width, height] = svg.getAttribute("viewBox").split(" ").map(Number), most = width > 500 ? 6 : 4;
  const values = [...ends, ...(atRandom === undefined ? [] : [atRandom]), ...curves.flat().flatMap((point) => point.slice(2))];
  const steps = Math.max(...curves.flat().map((point) => point[0])), ys = ticks(Math.min(...values), Math.max(...values), most);
  const x = (step) => 56 + ((width - 80) * step) / steps;
  const y = (value) => height - 45 - ((height - 55) * (value - ys[0])) / (ys.at(-1) - ys[0]);
  const level = (value, style) => shape("line", { x1: x(0), x2: x(steps), y1: y(value), y2: y(value), ...style });
  const text = (left, top, anchor, words) => shape("text", { x: left, y: top, "text-anchor": anchor }, words);
  const compact = Intl.NumberFormat("en", { notation: "compact" });
  svg.append(
    ...ys.flatMap((tick) => [level(tick, { stroke: "#8884" }), text(50, y(tick) + 4, "end", label(tick))]),
    ...ticks(0, steps, most).filter((tick) => tick <= steps).map((tick) => text(x(tick), height - 27, "middle", compact.format(tick))),
    text(x(steps / 2), height - 6, "middle", title));
  if (atRandom !== undefined) {
    svg.append(level(atRandom, { stroke: "#888", "stroke-dasharray": "5 4" }), text(x(steps), y(atRandom) - 5, "end", "random play"));
  }
  curves.forEach((curve, index) => {
    const stroke = COLOURS[index % COLOURS.length];
    const points = (its, column) => its.map((point) => `${x(point[0])},${y(point[column])}`).join(" ");
    svg.append(
      shape("polygon", { points: `${points(curve, 2)} ${points([...curve].reverse(), 3)}`, fill: stroke, opacity: 0.2 }),
      shape("polyline", { points: points(curve, 1), stroke, fill: "none", "stroke-width": 2 }));
  });
  return svg;
}

function showCurves() {
  const curves = methods.map((method) => method.curve), splits = Object.keys(methods[0].scores);
  // Several tasks share one curve, so no one task's random play belongs on it.
  const atRandom = splits.length === 1 ? randomPlay(splits[0])?.[measure] : undefined;
  const axis = hasSuccess ? { ends: [0, 1], label: (share) => `${percent(share)}%` } : {};
  $("learning").hidden = !curves.flat().length;
  if (curves.flat().length) chart($("curves"), curves, `${measure} on training episodes, by environment steps`, { ...axis, atRandom });
  for (const name of distinct(methods.flatMap((method) => Object.keys(method.losses)))) {
    const its = methods.map((method) => own(method.losses, name) ?? []), title = name.replaceAll("_", " ");
    if (its.some((curve) => curve.length > 1)) $("losses").append(chart(shape("svg", { viewBox: "0 0 360 190", role: "img", "aria-label": title }), its, title));
  }
  $("optimising").hidden = !$("losses").children.length;
  methods.forEach((method, index) => {
    const isDrawn = method.curve.length || Object.keys(method.losses).length;
    if (isDrawn && methods.length > 1) $("legend").append(make("div", { style: `color: ${COLOURS[index % COLOURS.length]}` }, `— ${method.name}`));
  });
}

function showSettings() {
  const keys = distinct(methods.flatMap((method) => Object.keys(method.settings)));
  $("run").hidden = !keys.length;
  if (methods.length > 1) $("settings").append(heading("", ...methods.map((method) => method.name)));
  for (const key of keys) {
    const values = methods.map((method) => own(method.settings, key) ?? "");
    const className = distinct(values).length > 1 ? "aggregate" : "";
    $("settings").append(make("tr", { className }, ...[key, ...values].map((value) => make("td", {}, value))));
  }
}

function showProgress() {
  const splits = Object.entries(methods[0].progress).filter(([, stages]) => stages?.length);
  const names = distinct(splits.flatMap(([, stages]) => stages.map(({ stage }) => stage)));
  $("far").hidden = !splits.length;
  $("progress").append(heading("split", ...names));
  for (const [split, stages] of splits) {
    const cells = stages.map(({ share, episodes }) => make("td", { title: `${episodes} episodes` }, percent(share)));
    $("progress").append(make("tr", {}, make("td", {}, split), ...cells));
  }
}

function showReliance() {
  const splits = Object.entries(reliance?.splits ?? {}), senses = Object.keys(splits[0]?.[1] ?? {});
  if (($("relying").hidden = !senses.length)) return;
  $("relied").textContent = reliance.steps;
  $("reliance").append(heading("split", "episodes", ...senses));
  for (const [split, its] of splits) {
    const cells = senses.map((sense) => figure({ ...its[sense], measure: "share" }, percent));
    $("reliance").append(make("tr", {}, make("td", {}, split), make("td", { className: "faint" }, its[senses[0]].episodes), ...cells));
  }
}

// Of the action that is chosen at the step in view. A word is shaded by its effect.
function showWhy(episode, step) {
  const why = episode.why?.[step];
  const shaded = ([word, effect]) => make("span", { style: `background: rgb(230 132 42 / ${+effect})`, title: `${percent(effect)}%` }, word);
  $("why").replaceChildren(...(why ? [
    make("p", {}, make("b", {}, "Why ", make("bdi", {}, episode.skills[step]), "? "), why.sentence),
    make("p", { dir: "auto" }, ...why.words.map(shaded))] : []));
}

function showRemarks(episode, step) {
  const { value, named, reasoning, trust, looked, chat } = episode.remarks?.[step] ?? {};
  const lines = [
    ["Value", value],
    ["Its language model named", named],
    ["It reasoned", reasoning],
    ["Its trust in the frame", trust],
    ["It looked at the marked patch for", looked?.for],
    ["The planner's choice (privileged)", episode.planner?.[step]],
  ];
  $("remarks").replaceChildren(...lines.filter(([, said]) => said !== undefined)
    .map(([label, said]) => make("div", {}, make("small", {}, `${label}: `), make("bdi", {}, String(said)))));
  $("look").hidden = !looked || $("picture").hidden;
  if (looked) {
    // Other cameras stand to the right of the first, which is square.
    const side = $("picture").clientHeight || 300, pixels = (patches) => `${(side * patches) / looked.side}px`;
    Object.assign($("look").style, { left: pixels(looked.column), top: pixels(looked.row), width: pixels(1), height: pixels(1) });
  }
  $("told").textContent = episode.texts?.[step] ?? "";
  const tokens = (count) => (count === null ? "" : `, ${count} tokens`);
  $("chat").replaceChildren(...(chat ?? []).flatMap((said) => [
    make("details", {}, make("summary", {}, `Prompt${said.frames ? ` with ${said.frames} frame(s)` : ""}${tokens(said.prompt_tokens)}`),
      ...said.prompt.map(([role, text]) => make("pre", {}, make("small", {}, `${role}: `), text))),
    make("details", { open: true }, make("summary", {}, `Reply${tokens(said.reply_tokens)}`), make("pre", {}, said.reply))]));
}

function showCauses(splits, causes) {
  $("failures").hidden = !causes.length;
  $("causes").append(heading("split", ...causes));
  for (const split of ["", ...splits]) {
    const cells = causes.map((cause) => {
      const count = episodes.filter((e) => e.cause === cause && (!split || e.split === split)).length;
      const browse = () => {
        [$("split").value, $("outcome").value, $("text").value] = [split, cause, ""];
        showList();
        $("browse").scrollIntoView();
      };
      return make("td", {}, count ? button(browse, count) : "");
    });
    $("causes").append(make("tr", { className: split ? "" : "aggregate" }, make("td", {}, split || "all"), ...cells));
  }
}

function markCurrent(list, index) {
  [...list.children].forEach((child, its) => (child.ariaCurrent = its === index ? "true" : null));
}

function showList() {
  const [split, wanted, text] = [$("split").value, $("outcome").value, $("text").value.toLowerCase()];
  const found = episodes.filter((e) =>
    (!split || e.split === split) && (!wanted || outcome(e) === wanted || (wanted === "any failure" && !e.success)) &&
    (e.frames || !$("framed").checked) && `${e.instruction} ${e.family} ${e.id}`.toLowerCase().includes(text));
  found.sort((a, b) => !a.why - !b.why || !a.frames - !b.frames);
  $("count").textContent = `${found.length} of ${episodes.length}` + (found.length > MOST_LISTED ? `; the first ${MOST_LISTED} are listed` : "");
  const open = (index) => (markCurrent($("list"), index), showEpisode(found[index]));
  $("list").replaceChildren(...found.slice(0, MOST_LISTED).map((e, index) => button(() => open(index), make("bdi", {}, e.instruction),
    make("small", {}, make("span", { className: e.success ? "good" : e.cause ? "bad" : "" }, outcome(e)), ` · ${e.steps} steps · ${e.family} · ${e.id}${e.why ? " · explained" : ""}`))));
  if (!($("episode").hidden = !found.length)) open(0);
}

function showEpisode(episode) {
  const show = (step) => {
    $("slider").value = step;
    markCurrent($("steps"), step);
    // A long episode has frames of its start alone.
    const image = images[episode.frames?.[step]];
    if (image) $("picture").src = image;
    [$("picture").hidden, $("unframed").hidden] = [!image, !!image || !images.length];
    $("caption").textContent = image ? caption : "";
    showRemarks(episode, step);
    showWhy(episode, step);
    const choices = episode.choices?.[step] ?? [];
    const told = Object.entries(episode.later_instructions || {}).findLast(([after]) => after <= step);
    $("sentence").textContent = told ? told[1] : episode.instruction;
    $("choices").replaceChildren(make("small", {}, choices.length ? "From here, the policy's top choices:" : ""),
      ...choices.map(([skill, share]) => make("div", {}, make("meter", { value: share }), ` ${percent(share)}% ${skill}`)));
  };
  $("goal").replaceChildren(
    make("div", {}, episode.goal ? `Goal: ${episode.goal}.` : ""),
    make("div", {}, episode.plan ? `The agent's plan: ${episode.plan.join("; ")}.` : ""),
    ...(episode.subgoals ?? []).map(([words, steps]) =>
      make("div", { className: steps === null ? "bad" : "good" }, steps === null ? `✗ ${words}` : `✓ ${words} (step ${steps})`)));
  Object.assign($("slider"), { max: episode.steps, oninput: () => show(+$("slider").value) });
  $("steps").replaceChildren(button(() => show(0), "start"), ...episode.skills.map((skill, step) =>
    button(() => show(step + 1), make("span", { className: episode.valid[step] ? "" : "bad" }, `${step + 1}. ${skill}${episode.valid[step] ? "" : " (invalid)"}`),
      make("small", { className: episode.rewards[step] > 0 ? "good" : "" }, episode.rewards[step].toFixed(2)))));
  show(0);
}

showScores();
showReliance();
showCurves();
showSettings();
if (episodes.length) {
  const failures = episodes.filter((e) => e.cause).map((e) => e.cause);
  const times = (cause) => failures.filter((its) => its === cause).length;
  const splits = distinct(episodes.map((e) => e.split)), causes = distinct(failures).sort((a, b) => times(b) - times(a));
  for (const [id, names] of [["split", splits], ["outcome", hasSuccess || isMixed ? ["success", "any failure", ...causes] : []]]) {
    $(id).append(make("option", { value: "" }, "all"), ...names.map((name) => make("option", { value: name }, name)));
  }
  $("details").hidden = false;
  $("filters").oninput = $("filters").onchange = (event) => (event.type === "input") === (event.target === $("text")) && showList();
  showProgress();
  showCauses(splits, causes);
  showList();
}
