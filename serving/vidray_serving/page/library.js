// The video list and the search results.

import { getFrameUrl, sendRequest, getVideoPath } from "./api.js";
import { getElement, formatTime, createElement, showNotice, setText, showDialog } from "./dom.js";
import * as viewer from "./viewer.js";

const PAGE_SIZE = 100;
const INDEXING_POLL_MS = 500;
const IDLE_POLL_MS = 5000;

const rowsById = new Map();
let pageCount = 1;
let pollTimer;
// A response is ignored unless it belongs to the latest request.
let latestRefreshId = 0;
let latestSearchId = 0;

export async function refreshVideos() {
  clearTimeout(pollTimer);
  const requestId = ++latestRefreshId;
  const offsets = Array.from({ length: pageCount }, (_, pageIndex) => pageIndex * PAGE_SIZE);
  let videos = [];
  try {
    const responses = await Promise.all(offsets.map((offset) => sendRequest("GET", `videos?offset=${offset}&limit=${PAGE_SIZE}`)));
    if (requestId !== latestRefreshId) return;
    videos = responses.flatMap((response) => response.videos);
    renderVideos(videos, responses[0].total);
  } catch (error) {
    if (requestId !== latestRefreshId) return;
    showLibraryStatus(`${error.message} Trying again…`, true);
  }
  const isIndexing = videos.some((video) => video.status === "indexing");
  pollTimer = setTimeout(refreshVideos, isIndexing ? INDEXING_POLL_MS : IDLE_POLL_MS);
}

export function selectVideo(info, seconds) {
  viewer.openVideo(info, seconds);
  for (const [id, row] of rowsById) row.button.ariaCurrent = id === info.id;
}

function showLibraryStatus(text, isError = false) {
  setText(getElement("library-state"), text);
  getElement("library-state").classList.toggle("error", isError);
}

// Existing rows are updated in place, which preserves the keyboard focus.
function renderVideos(videos, totalCount) {
  showLibraryStatus(totalCount ? "" : "No videos yet.");
  getElement("count").textContent = totalCount || "";
  getElement("more").hidden = videos.length >= totalCount;
  const videoIds = new Set(videos.map((video) => video.id));
  for (const [id, row] of rowsById) {
    if (videoIds.has(id)) continue;
    row.item.remove();
    rowsById.delete(id);
  }
  videos.forEach((info, index) => {
    if (!rowsById.has(info.id)) {
      rowsById.set(info.id, createRow(info.name));
      getElement("videos").insertBefore(rowsById.get(info.id).item, getElement("videos").children[index] ?? null);
    }
    updateRow(rowsById.get(info.id), info);
    if (info.id === viewer.currentVideo?.id) viewer.openVideo(info);
  });
}

export function createRow(name) {
  const thumbnail = createElement("span", { className: "picture" });
  const detail = createElement("span", { className: "detail muted" });
  const progressBar = createElement("progress", { hidden: true, ariaLabel: "Progress" });
  const label = createElement("span", { className: "label" }, createElement("span", { className: "name", title: name }, name), detail, progressBar);
  const button = createElement("button", {}, thumbnail, label);
  return { item: createElement("li", {}, button), button, thumbnail, detail, progressBar };
}

function showThumbnail(row, id, seconds) {
  row.thumbnail.replaceChildren(createElement("img", { src: getFrameUrl(id, seconds), alt: "", loading: "lazy" }));
}

function updateRow(row, info) {
  row.button.onclick = () => {
    selectVideo(info);
    getElement("question").focus();
  };
  row.button.ariaCurrent = info.id === viewer.currentVideo?.id;
  row.progressBar.hidden = info.status !== "indexing";
  row.detail.classList.toggle("error", info.status === "failed");
  if (info.status === "ready") {
    row.detail.textContent = `${formatTime(info.duration)}${info.source === "store" ? " · in the store" : ""}`;
    if (!row.thumbnail.firstChild) showThumbnail(row, info.id, info.duration / 2);
  } else if (info.status === "failed") {
    row.detail.textContent = "Failed";
  } else if (info.progress) {
    row.detail.textContent = `Indexing ${Math.round(100 * info.progress)}%`;
    row.progressBar.value = info.progress;
  } else {
    row.detail.textContent = "Indexing…";
  }
}

function createHitRow({ clip, name, seconds, score }) {
  const row = createRow(name);
  row.item.dataset.clip = clip;
  row.detail.textContent = `at ${formatTime(seconds)} · score ${score.toFixed(3)}`;
  showThumbnail(row, clip, seconds);
  row.button.onclick = () =>
    sendRequest("GET", getVideoPath(clip)).then((info) => selectVideo(info, seconds), (error) => showNotice(error.message));
  return row.item;
}

export async function searchVideos(text) {
  const requestId = ++latestSearchId;
  getElement("search-text").value = text;
  getElement("results").hidden = !text;
  getElement("library").hidden = Boolean(text);
  getElement("hits").replaceChildren();
  if (!text) return;
  const statusElement = getElement("results-state");
  statusElement.textContent = "Searching…";
  const { hits, error } = await sendRequest("POST", "search", { text }).catch((error) => ({ hits: [], error }));
  if (requestId !== latestSearchId) return;
  statusElement.textContent = error?.message ?? (hits.length ? "" : "There is nothing to search yet.");
  statusElement.classList.toggle("error", Boolean(error));
  getElement("hits").replaceChildren(...hits.map(createHitRow));
}

getElement("search").addEventListener("submit", (event) => {
  event.preventDefault();
  searchVideos(getElement("search-text").value.trim());
});
getElement("search-text").addEventListener("input", (event) => event.target.value || searchVideos(""));
getElement("clear-search").addEventListener("click", () => {
  searchVideos("");
  getElement("search-text").focus();
});

getElement("more").addEventListener("click", () => {
  pageCount += 1;
  refreshVideos();
});

getElement("delete").addEventListener("click", async () => {
  const { id, name } = viewer.currentVideo;
  getElement("confirm-text").textContent = `Delete ${name}? This cannot be undone.`;
  if ((await showDialog(getElement("confirm"))) !== "delete") return;
  try {
    await sendRequest("DELETE", getVideoPath(id));
  } catch (error) {
    if (error.status !== 404) return showNotice(error.message);
  }
  viewer.removeVideo(id);
  [...getElement("hits").children].find((item) => item.dataset.clip === id)?.remove();
  getElement("choose").focus();
  refreshVideos();
});
