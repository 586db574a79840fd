const NETWORK_ERROR_MESSAGE = "The server cannot be reached.";

export const getVideoPath = (id) => `videos/${encodeURIComponent(id)}`;
export const getFileUrl = (id) => `v1/files/${encodeURIComponent(id)}`;
export const getFrameUrl = (id, seconds) => `v1/frames/${encodeURIComponent(id)}?seconds=${seconds}`;

export const getApiKey = () => sessionStorage.getItem("key");
export const setApiKey = (key) => sessionStorage.setItem("key", key);

// Unlike fetch, XMLHttpRequest reports the progress of an upload.
export function sendRequest(method, path, body, onProgress) {
  return new Promise((resolve, reject) => {
    const xhr = new XMLHttpRequest();
    xhr.open(method, `v1/${path}`);
    xhr.responseType = "json";
    if (getApiKey()) xhr.setRequestHeader("Authorization", `Bearer ${getApiKey()}`);
    if (onProgress) xhr.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    xhr.onerror = () => reject(new Error(NETWORK_ERROR_MESSAGE));
    xhr.onload = () => {
      if (xhr.status < 300) return resolve(xhr.response);
      const message = xhr.response?.error?.message ?? `The server returned status ${xhr.status}.`;
      reject(Object.assign(new Error(message), { status: xhr.status }));
    };
    if (body && !(body instanceof FormData)) {
      xhr.setRequestHeader("Content-Type", "application/json");
      body = JSON.stringify(body);
    }
    xhr.send(body);
  });
}
