// Everything on the page but the jobs.

import { Chart } from "./chart.js";
import { badge, byId, html, jobLink, show, span, svg, table } from "./dom.js";
import { ago, compact, duration, number, relativeTime } from "./format.js";

const COLOURS = 6;
const STAGES = [
  ["running", "Running", "running", "captured by a node"],
  ["due", "Due", "waiting", "waiting for a worker"],
  ["scheduled", "Scheduled", "waiting", "not due yet"],
  ["blocked", "Blocked", "waiting", "behind a key or a limit"],
  ["failed", "Failed", "failed", "kept to inspect"],
];

const total = (values) => values.reduce((sum, value) => sum + value, 0);

const throughput = new Chart(byId("throughput"), {
  title: "Throughput",
  headline: ({ rates }) => [number(total(Object.values(rates))), "jobs a second"],
  tick: compact,
  least: 1,
  stacked: true,
});
const backlog = new Chart(byId("backlog"), {
  title: "Backlog",
  headline: (sample) => [count(sample, sample.capped, "due"), "due and waiting"],
  tick: compact,
  least: 2,
});
const lateness = new Chart(byId("lateness"), {
  title: "Lateness",
  headline: ({ lateness: late }) =>
    late ? [duration(late.median), `at most ${duration(late.max)}`] : ["–", "no job started"],
  tick: (seconds) => (seconds < 1 ? duration(seconds) : `${compact(seconds)} s`),
  least: 0.002,
});

/** A node keeps its colour for as long as the page is open. */
const colours = new Map();
function colourOf(id) {
  if (!colours.has(id)) colours.set(id, `c${colours.size % COLOURS}`);
  return colours.get(id);
}

function count(jobs, capped, stage) {
  return `${number(jobs[stage])}${capped.includes(stage) ? "+" : ""}`;
}

export function showOverview(overview, history) {
  showProblems(overview);
  showStages(overview);
  showNodes(overview);
  showQueues(overview);
  showRecurring(overview);
  showCharts(history);
}

function showProblems({ problems, oldest_overdue: job }) {
  byId("problems").hidden = !problems.length;
  const oldest = job && [
    "Longest overdue: ",
    jobLink(job, job.function),
    `, by ${duration(job.overdue)}. ${job.reason.text}`,
  ];
  show(
    byId("problems"),
    problems.map((text) => html("p", {}, html("strong", {}, text))),
    oldest && html("p", {}, oldest),
  );
}

function showStages({ jobs, capped, oldest_overdue: oldest }) {
  const tiles = STAGES.map(([stage, label, state, note]) =>
    html(
      "button",
      { class: `card ${stage}`, "data-state": state },
      html("h2", {}, label),
      html("strong", { class: jobs[stage] ? "some" : "" }, count(jobs, capped, stage)),
      span("muted", stage === "due" && oldest ? `oldest is ${duration(oldest.overdue)} late` : note),
    ),
  );
  show(byId("stages"), tiles);
}

function showNodes({ nodes, rate, scheduler_type: type }) {
  const share = (node) => {
    if (node.rate === null) return undefined;
    const percent = Math.round(rate ? (100 * node.rate) / rate : 0);
    const bar = (width, kind) => svg("rect", { width: `${width}%`, height: 6, rx: 3, class: kind });
    const track = svg("svg", { class: `share ${colourOf(node.id)}` }, bar(100, "track"), bar(percent));
    return [track, span("percent", `${percent}%`)];
  };
  const columns = [
    ["Name", "", (n) => html("span", { class: `key ${colourOf(n.id)}`, title: n.id }, n.name)],
    ["State", "", (n) => badge(n.state)],
    ["Role", "wide muted", (n) => n.role],
    ["Queues", "wide muted", (n) => n.queues.join(", ")],
    ["Share of work", "wide", share],
    ["Jobs/s", "number", (n) => number(n.rate)],
    ["Running", "number", (n) => number(n.running)],
    ["Done", "number wide", (n) => number(n.done)],
    ["Failed", "number wide", (n) => number(n.failed)],
    ["Lateness", "number wide", (n) => duration(n.lateness?.median)],
    ["Heartbeat", "number wide muted", (n) => ago(n.heartbeat_age)],
  ];
  const empty = type === "legacy" ? "Legacy engines do not report." : "No engine is running.";
  show(byId("nodes"), table(columns, nodes, empty));
}

function showQueues({ queues, capped }) {
  const some = (n, noun) => `${n} ${noun}${n === 1 ? "" : "s"}`;
  const servers = ({ engines, workers }) =>
    `${some(engines, "engine")}${workers ? `, ${some(workers, "worker")}` : ""}`;
  const columns = [
    ["Name", "", (queue) => queue.name],
    ["Served by", "wide muted", servers],
    ...STAGES.map(([stage, label]) => [
      label,
      ["due", "failed"].includes(stage) ? "number" : "number wide",
      ({ jobs }) => span(jobs[stage] ? "" : "faint", count(jobs, capped, stage)),
    ]),
    ["Behind by", "number", (queue) => (queue.paused ? badge("paused") : duration(queue.overdue))],
  ];
  show(byId("queues"), table(columns, queues, "There are no jobs and no engines."));
}

function showRecurring({ recurring }) {
  const times = (s) =>
    s.cron ? [span("code", s.cron), " ", span("muted", s.timezone)] : `every ${duration(s.every)}`;
  const next = (s) => (s.paused ? badge("paused") : relativeTime(s.next_run_at));
  const columns = [
    ["Name", "text", (s) => [s.name, s.error && span("line bad", s.error)]],
    ["Function", "wide text code", (s) => s.func_name],
    ["When", "", times],
    ["Queue", "wide muted", (s) => s.queue],
    ["Next run", "number", (s) => (s.error ? badge("stopped") : next(s))],
  ];
  show(byId("recurring"), table(columns, recurring, "There are no schedules."));
}

function showCharts(history) {
  const ids = [...new Set(history.flatMap(({ rates }) => Object.keys(rates)))];
  const perNode = ids.map((id) => ({ colour: colourOf(id), value: (s) => s.rates[id] ?? 0 }));
  throughput.update(history, ids.length ? perNode : [{ colour: "c0", value: () => 0 }]);
  backlog.update(history, [{ colour: "c0", value: (s) => s.due }]);
  lateness.update(history, [
    { colour: "c0", label: "median", value: (s) => s.lateness?.median },
    { colour: "grey", label: "max", value: (s) => s.lateness?.max },
  ]);
}
