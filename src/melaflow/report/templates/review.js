"use strict";
const lesions = [...document.querySelectorAll(".lesion")];
const [filter, progress, download] = ["filter", "progress", "download"].map((id) =>
  document.getElementById(id),
);
const getLabel = (lesion) => lesion.querySelector("[type=radio]:checked").value;
const getStorageKey = (lesion) => `melaflow-review:${lesion.dataset.key}`;
let hasUnsavedDecisions = false;

function updateProgress() {
  const decidedCount = lesions.filter(getLabel).length;
  progress.value = `${decidedCount} of ${lesions.length} decided`;
  download.disabled = !decidedCount;
}

// localStorage throws where it is blocked or full. The page then warns before it closes.
function storeDecision(lesion) {
  try {
    if (getLabel(lesion)) localStorage.setItem(getStorageKey(lesion), getLabel(lesion));
    else localStorage.removeItem(getStorageKey(lesion));
  } catch {
    hasUnsavedDecisions = true;
  }
  updateProgress();
}

function restoreDecisions() {
  try {
    for (const lesion of lesions) {
      const label = localStorage.getItem(getStorageKey(lesion)) ?? "";
      for (const input of lesion.querySelectorAll("[type=radio]")) {
        if (input.value === label) input.checked = true;
      }
    }
  } catch {
    // Nothing was stored.
  }
  updateProgress();
}

// Not reapplied after a decision, so that a lesion stays in view while it can be corrected.
function applyFilter() {
  for (const lesion of lesions) {
    const isFlagged = lesion.classList.contains("flagged");
    lesion.hidden = !{ all: true, flagged: isFlagged, undecided: !getLabel(lesion) }[filter.value];
  }
  for (const group of document.querySelectorAll(".group")) {
    group.hidden = !group.querySelector(".lesion:not([hidden])");
  }
}

function downloadDecisions() {
  const rows = lesions.filter(getLabel).flatMap((lesion) =>
    [...lesion.querySelectorAll("figure")].map((figure) => figure.dataset.row + getLabel(lesion)),
  );
  // Excel needs the byte order mark to read UTF-8.
  const text = `\ufeff${[download.dataset.header, ...rows].join("\r\n")}\r\n`;
  const href = URL.createObjectURL(new Blob([text], { type: "text/csv" }));
  Object.assign(document.createElement("a"), { href, download: download.dataset.name }).click();
  hasUnsavedDecisions = false;
}

if (lesions.length) {
  restoreDecisions();
  document.querySelector(".toolbar").hidden = false;
  filter.addEventListener("change", applyFilter);
  download.addEventListener("click", downloadDecisions);
  addEventListener("storage", restoreDecisions);
  addEventListener("change", ({ target }) => {
    if (target.type === "radio") storeDecision(target.closest(".lesion"));
  });
  addEventListener("beforeunload", (event) => {
    if (hasUnsavedDecisions) event.preventDefault();
  });
}
