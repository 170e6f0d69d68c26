// The reviewer's verdicts. Each has a time, and applies to one mask, identified by its hash.

const VERDICTS = queryAll("[data-verdict]").map((button) => button.dataset.verdict);
const NO_VERDICT = { verdict: "", note: "", mask: "", time: "" };
const STORAGE_PREFIX = "glioma-zoo";
const unsavedVerdicts = new Map(); // by storage key, if localStorage is unavailable
let localVerdicts = readLocalVerdicts();

function getStorageKey({ id, maskHash }) {
  return JSON.stringify([STORAGE_PREFIX, id, maskHash, maskHash === "none" && REPORT.title]);
}

/** Return the verdicts given in this browser, as lists by case ID. */
function readLocalVerdicts() {
  let stored = [];
  try {
    const prefix = `["${STORAGE_PREFIX}",`;
    stored = Object.entries(localStorage).filter(([key]) => key.startsWith(prefix));
  } catch {
    // localStorage is disabled.
  }
  const verdicts = [...new Map([...stored, ...unsavedVerdicts])].map(([key, json]) => {
    const [, id, mask] = JSON.parse(key);
    return { time: "", ...JSON.parse(json), key, id, mask };
  });
  return Map.groupBy(verdicts, ({ id }) => id);
}

/** Return the newest verdict on the case's current mask, or else on an earlier mask of it. */
function getLatestVerdict(entry) {
  const key = getStorageKey(entry);
  const candidates = (localVerdicts.get(entry.id) ?? []).filter(
    // Another report may have the same case ID, for another patient.
    (local) => local.key === key || local.report === location.pathname,
  );
  if (entry.importedVerdict) candidates.push(entry.importedVerdict);
  const applicable = candidates.filter((verdict) => appliesToMask(verdict, entry));
  const getNewer = (first, second) => (second.time > first.time ? second : first);
  return candidates.length ? (applicable.length ? applicable : candidates).reduce(getNewer) : NO_VERDICT;
}

const appliesToMask = ({ mask }, entry) => mask === "" || mask === entry.maskHash;

/** Return the verdict and note to display. Those of an earlier mask are marked as outdated. */
function getVerdict(entry) {
  const latest = getLatestVerdict(entry);
  if (appliesToMask(latest, entry) || !(latest.verdict || latest.note)) return latest;
  const text = [latest.verdict, latest.note].filter(Boolean).join(". ");
  return { verdict: "outdated", note: `Before the mask changed: ${text}` };
}

/** Return the verdict that counts as a review of the current mask, or "". */
const getValidVerdict = (entry) => VERDICTS.find((name) => name === getVerdict(entry).verdict) ?? "";

/** Store `verdict` and the note field for the open case. */
function saveVerdict(verdict) {
  const key = getStorageKey(current.entry);
  const time = new Date().toISOString();
  const json = JSON.stringify({ verdict, note: query("#note").value, time, report: location.pathname });
  try {
    localStorage.setItem(key, json);
  } catch {
    unsavedVerdicts.set(key, json);
  }
  reloadVerdicts();
}

function reloadVerdicts() {
  localVerdicts = readLocalVerdicts();
  renderVerdicts();
}

/** Show the verdicts in the case list, the counter and the open case's controls. */
function renderVerdicts() {
  for (const [entry, row] of ROW_BY_CASE) {
    const label = row.querySelector(".verdict");
    const { verdict } = getVerdict(entry);
    if (label.textContent !== verdict) label.textContent = label.dataset.is = verdict;
  }
  const count = `Reviewed ${REPORT.cases.filter(getValidVerdict).length} of ${REPORT.cases.length}`;
  const warning = unsavedVerdicts.size && "This browser stores nothing: export before you close it.";
  query("#reviewed").textContent = joinParts(count, warning);
  const { verdict, note } = current.entry ? getVerdict(current.entry) : NO_VERDICT;
  for (const button of queryAll("[data-verdict]")) setPressed(button, button.dataset.verdict === verdict);
  if (query("#note").value !== note) query("#note").value = note;
  applyFilter();
}

/** Download each case's latest verdict as verdicts.csv, for `zoo measure --verdicts`. */
function exportVerdicts() {
  // An apostrophe before a formula keeps it text in a spreadsheet.
  const formatCell = (text) => `"${text.replace(/^(?=\s*[-+=@])/, "'").replaceAll('"', '""')}"`;
  const rows = REPORT.cases.flatMap((entry) => {
    const latest = getLatestVerdict(entry);
    if (latest === NO_VERDICT) return [];
    return [entry.id, latest.verdict, latest.note, latest.mask || entry.maskHash, latest.time].map(formatCell).join();
  });
  const text = ["\ufeffcase,verdict,note,mask,time", ...rows, ""].join("\r\n");
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: "verdicts.csv" }).click();
}

for (const button of queryAll("[data-verdict]")) {
  // Choosing the same verdict again clears it.
  button.onclick = () => saveVerdict(button.ariaPressed === "true" ? "" : button.dataset.verdict);
}
query("#note").oninput = () => saveVerdict(getValidVerdict(current.entry));
query("#export").onclick = exportVerdicts;
addEventListener("storage", reloadVerdicts);
addEventListener("beforeunload", (event) => unsavedVerdicts.size && event.preventDefault());
