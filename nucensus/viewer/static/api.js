/** Requests to the server. URLs are relative, so they carry the token of the page's path. */

const pageQuery = new URLSearchParams(location.search);

/** The input and patch that this page shows. */
export const pageInput = { name: pageQuery.get("input") ?? "", patch: Number(pageQuery.get("patch") ?? 0) };

export class ConnectionError extends Error {}

export function buildViewerUrl(name, patch) {
  return `view?${new URLSearchParams(patch === undefined ? { input: name } : { input: name, patch })}`;
}

export function buildApiUrl(endpoint, parameters = {}) {
  const entries = Object.entries({ ...pageInput, ...parameters });
  const pairs = entries.flatMap(([key, values]) => [values].flat().map((value) => [key, value]));
  return `api/${endpoint}?${new URLSearchParams(pairs)}`;
}

/** Return the `Response`, or throw an error with the server's message. */
export async function sendRequest(endpoint, parameters, { body, ...options } = {}) {
  const content = body && { body: JSON.stringify(body), headers: { "Content-Type": "application/json" } };
  const response = await fetch(buildApiUrl(endpoint, parameters), { ...options, ...content }).catch((error) => {
    if (error.name === "AbortError") throw error;
    throw new ConnectionError("The server does not respond. Run “nucensus view” again, and this page reconnects.");
  });
  if (response.ok) return response;
  const isJson = response.headers.get("Content-Type") === "application/json";
  throw new Error(isJson ? (await response.json()).error : await response.text());
}

export async function fetchJson(endpoint, parameters, options) {
  return (await sendRequest(endpoint, parameters, options)).json();
}

export const postJson = (endpoint, body) => fetchJson(endpoint, {}, { method: "POST", body });
