// npm's oidc-provider on loopback, with rotating refresh tokens: `oidc.mjs PACKAGE_URL CLIENT`.
// It signs everyone in as "ann", and counts the attempts to refresh at /refreshes.
import { createServer } from "node:http";

const { default: Provider } = await import(process.argv[2]);
const client = JSON.parse(process.argv[3]);
const server = createServer();
await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
const url = `http://127.0.0.1:${server.address().port}`;

const provider = new Provider(url, {
  clients: [{ ...client, grant_types: ["authorization_code", "refresh_token"] }],
  features: { devInteractions: { enabled: false }, revocation: { enabled: true } },
  pkce: { required: () => true },
  rotateRefreshToken: true,
  findAccount: (_, sub) => ({ accountId: sub, claims: () => ({ sub }) }),
});
let refreshes = 0;
for (const event of ["grant.success", "grant.error"]) {
  provider.on(event, (ctx) => (refreshes += ctx.oidc.params?.grant_type === "refresh_token"));
}

const serve = provider.callback();
server.on("request", async (request, response) => {
  if (request.url === "/refreshes") return response.end(String(refreshes));
  if (!request.url.startsWith("/interaction/")) return serve(request, response);
  const grant = new provider.Grant({ accountId: "ann", clientId: client.client_id });
  grant.addOIDCScope("openid offline_access");
  const result = { login: { accountId: "ann" }, consent: { grantId: await grant.save() } };
  await provider.interactionFinished(request, response, result);
});
console.log(url);
