/** Middleware that takes each HTTP request to the member that owns its key. */

import { Buffer } from "node:buffer";
import { once } from "node:events";
import type { IncomingMessage, OutgoingHttpHeaders, ServerResponse } from "node:http";
import { checked, wait } from "./calls.ts";
import { InvalidRequest, NotOwner, TryAgain } from "./errors.ts";
import type { Group } from "./group.ts";
import type * as native from "./native.ts";
import { checkNames, seconds } from "./options.ts";
import { type Key, keyOf } from "./values.ts";

export interface ForwardOptions {
  /** Milliseconds in which the owner must be found and begin its response: 10,000. */
  timeout?: number;
  /** A larger body gets 413. The default is 2 MiB. */
  bodyLimit?: number;
  /** With `serverName`: reach members over HTTPS, and trust the authorities in this PEM file. */
  tlsCa?: string;
  serverName?: string;
  /** Without it, a request with credentials goes in plain HTTP only to loopback. */
  allowCleartextCredentials?: boolean;
}

type Delivery = ReturnType<native.Forwarder["deliver"]>;

/**
 * A handler for `node:http` or Express, which runs `handler` on the owner of the request's key.
 *
 * If `handler` throws `NotOwner`, the request is sent again to wherever the key has gone.
 * `TryAgain` becomes 503, and `InvalidRequest` 400. The body is read here, so that it can be sent
 * again: no body parser may come first.
 */
export function forward<Request extends IncomingMessage, Response extends ServerResponse>(
  group: Group<unknown>,
  key: (request: Request) => Key,
  handler: (request: Request, response: Response, body: Buffer) => unknown,
  options: ForwardOptions = {},
): (request: Request, response: Response, next?: (error: unknown) => void) => Promise<void> {
  checkNames(options, ["timeout", "bodyLimit", "tlsCa", "serverName", "allowCleartextCredentials"]);
  const { bodyLimit = 2 << 20 } = options;
  const forwarder = group.forwarder({
    timeout: seconds("timeout", options.timeout),
    tls_ca: options.tlsCa,
    server_name: options.serverName,
    allow_cleartext_credentials: options.allowCleartextCredentials ?? false,
  });

  async function serve(request: Request, response: Response, signal: AbortSignal): Promise<void> {
    const head = headOf(request, key(request));
    const body = await readBody(request, bodyLimit);
    if (body === null) return refuse(response, 413, `the body has more than ${bodyLimit} bytes`);
    const delivery = checked(() => forwarder.deliver(head, body));
    const headers = response.getHeaders();
    try {
      let step;
      while ((step = await wait(() => delivery.next(), { signal })) === "local") {
        try {
          return void await handler(request, response, body);
        } catch (error) {
          if (!(error instanceof NotOwner) || response.headersSent) throw error;
          restore(response, headers);
        }
      }
      await relay(step as native.ResponseHead, delivery, response, signal);
    } finally {
      delivery.close();
    }
  }

  return async (request, response, next) => {
    const gone = new AbortController();
    response.once("close", () => gone.abort());
    try {
      await serve(request, response, gone.signal);
    } catch (error) {
      if (!gone.signal.aborted) fail(response, error, next);
    }
  };
}

function headOf(request: IncomingMessage & { originalUrl?: string }, key: Key): string {
  const { method, rawHeaders } = request;
  const headers = rawHeaders.flatMap((name, at) => at % 2 ? [] : [[name, rawHeaders[at + 1]]]);
  // Express takes a router's mount path off `url`.
  const target = request.originalUrl ?? request.url;
  return JSON.stringify({ key: keyOf(key), method, target, headers });
}

/** Null if it is over the limit. */
async function readBody(request: IncomingMessage, limit: number): Promise<Buffer | null> {
  if (request.readableDidRead) {
    throw new Error(
      "the request's body has been read, so it cannot be forwarded: put no body parser before " +
        "forward(), and use the handler's third argument",
    );
  }
  const parts = [];
  let length = 0;
  for await (const part of request.iterator({ destroyOnReturn: false })) {
    length += part.length;
    if (length > limit) break;
    parts.push(part);
  }
  // The client reads the refusal only once it has sent the rest.
  request.resume();
  return length > limit ? null : Buffer.concat(parts);
}

/** Takes back what a handler set before it found that it was not the owner. */
function restore(response: ServerResponse, headers: OutgoingHttpHeaders): void {
  response.statusCode = 200;
  response.getHeaderNames().forEach((name) => response.removeHeader(name));
  Object.entries(headers).forEach(([name, value]) => response.setHeader(name, value!));
}

async function relay(
  head: native.ResponseHead,
  delivery: Delivery,
  response: ServerResponse,
  signal: AbortSignal,
): Promise<void> {
  head.headers.forEach(([name]) => response.removeHeader(name));
  head.headers.forEach(([name, value]) => response.appendHeader(name, value));
  response.writeHead(head.status);
  let part;
  while ((part = await wait(() => delivery.next(), { signal })) !== null) {
    if (!response.write(part)) await once(response, "drain", { signal });
  }
  response.end();
}

function fail(response: ServerResponse, error: unknown, next?: (error: unknown) => void): void {
  const isOurs = error instanceof InvalidRequest || error instanceof TryAgain;
  if (next && !isOurs) return next(error);
  if (error instanceof InvalidRequest && !response.headersSent) {
    return refuse(response, 400, error.message);
  }
  // The cause goes to the log alone, since it can name the cluster's insides.
  console.error("watchd: a request failed:", isOurs ? error.message : error);
  if (response.headersSent) response.destroy();
  else if (isOurs) refuse(response, 503, "the answer cannot be proved now");
  else refuse(response, 500, "the request failed");
}

function refuse(response: ServerResponse, status: number, why: string): void {
  const body = `${why}\n`;
  const length = Buffer.byteLength(body);
  const headers = { "content-type": "text/plain; charset=utf-8", "content-length": length };
  response.writeHead(status, headers).end(body);
}
