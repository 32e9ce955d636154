// Builds watchd.node for `npm pack`.

import { execFileSync } from "node:child_process";
import { copyFileSync } from "node:fs";

const command = ["build", "--release", "--locked", "--message-format=json-render-diagnostics"];
const stdio = ["ignore", "pipe", "inherit"];
const printed = execFileSync("cargo", command, { encoding: "utf8", stdio, maxBuffer: 1 << 26 });
const messages = printed.trim().split("\n").map((line) => JSON.parse(line));
const library = messages.findLast(({ target }) => target?.name === "watchd_nodejs");
copyFileSync(library.filenames[0], "watchd.node");
