// The identity provider of the lab's sign-in tests: oidc-provider, with its own pages for signing in.
// Usage: node provider.js DIRECTORY ISSUER REDIRECT_URI...
//
// Any password passes. The login `ann+noc+bank` is ann@example.net, in the groups noc and bank.
// While DIRECTORY/false-claims.json exists, its claims replace those of each ID token, which is then
// signed again with the provider's key.
"use strict";

const crypto = require("node:crypto");
const fs = require("node:fs");
const https = require("node:https");

const [directory, issuer, ...redirects] = process.argv.slice(2);
const read = (name) => fs.readFileSync(`${directory}/${name}`, "utf8");
const { privateKey } = crypto.generateKeyPairSync("rsa", { modulusLength: 2048 });

function findAccount(context, login) {
  const [name, ...groups] = login.split("+");
  return { accountId: login, claims: () => ({ sub: login, email: `${name}@example.net`, groups }) };
}

function falsify(token) {
  const [header, payload] = token.split(".");
  const claims = JSON.parse(Buffer.from(payload, "base64url"));
  Object.assign(claims, JSON.parse(read("false-claims.json")));
  const signed = `${header}.${Buffer.from(JSON.stringify(claims)).toString("base64url")}`;
  return `${signed}.${crypto.sign("sha256", Buffer.from(signed), privateKey).toString("base64url")}`;
}

async function serve() {
  const { default: Provider } = await import("oidc-provider");
  const provider = new Provider(issuer, {
    clients: [{ client_id: "vsup", client_secret: read("oidc-secret").trim(), redirect_uris: redirects }],
    claims: { email: ["email"], groups: ["groups"] },
    jwks: { keys: [privateKey.export({ format: "jwk" })] },
    pkce: { required: () => true },
    findAccount,
  });
  provider.use(async (context, next) => {
    await next();
    const hasToken = context.body && context.body.id_token;
    if (hasToken && fs.existsSync(`${directory}/false-claims.json`)) {
      context.body.id_token = falsify(context.body.id_token);
    }
  });
  const tls = { cert: read("id.pem"), key: read("id.key") };
  https.createServer(tls, provider.callback()).listen(new URL(issuer).port, "0.0.0.0");
}

serve();
