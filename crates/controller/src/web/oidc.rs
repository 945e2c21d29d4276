//! Asks the identity provider who a person is: OpenID Connect's code flow, with PKCE.
//!
//! The provider's metadata and keys are fetched for each step, so a rotated key needs no reload.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use openidconnect::core::{
    CoreAuthDisplay, CoreAuthPrompt, CoreAuthenticationFlow, CoreErrorResponseType,
    CoreGenderClaim, CoreJsonWebKey, CoreJweContentEncryptionAlgorithm, CoreJwsSigningAlgorithm,
    CoreProviderMetadata, CoreRevocableToken, CoreRevocationErrorResponse,
    CoreTokenIntrospectionResponse, CoreTokenType,
};
use openidconnect::{
    AdditionalClaims, AuthType, AuthorizationCode, ClientId, ClientSecret, CsrfToken,
    EmptyExtraTokenFields, EndpointMaybeSet, EndpointNotSet, EndpointSet, HttpRequest,
    HttpResponse, IdTokenFields, IssuerUrl, Nonce, OAuth2TokenResponse, PkceCodeChallenge,
    PkceCodeVerifier, RedirectUrl, Scope, StandardErrorResponse, StandardTokenResponse,
    TokenResponse, UserInfoClaims,
};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use vsup_model::config::input;
use vsup_model::config::input::InvalidFile;
use vsup_rescue::net::http;

use crate::config::web::{Oidc, SecureUrl};
use crate::store::tokens::Person;

/// The page to which the provider sends the browser back.
pub const CALLBACK: &str = "callback";
const TIMEOUT: Duration = Duration::from_secs(8);
const MAX_ANSWER_BYTES: usize = 1 << 20;
const MAX_USER_BYTES: usize = 255;

/// The claims that the standard does not define, among which is the one that lists the groups.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct OtherClaims(BTreeMap<String, Value>);

impl AdditionalClaims for OtherClaims {}

type Tokens = StandardTokenResponse<
    IdTokenFields<
        OtherClaims,
        EmptyExtraTokenFields,
        CoreGenderClaim,
        CoreJweContentEncryptionAlgorithm,
        CoreJwsSigningAlgorithm,
    >,
    CoreTokenType,
>;

type Client = openidconnect::Client<
    OtherClaims,
    CoreAuthDisplay,
    CoreGenderClaim,
    CoreJweContentEncryptionAlgorithm,
    CoreJsonWebKey,
    CoreAuthPrompt,
    StandardErrorResponse<CoreErrorResponseType>,
    Tokens,
    CoreTokenIntrospectionResponse,
    CoreRevocableToken,
    CoreRevocationErrorResponse,
    EndpointSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointNotSet,
    EndpointMaybeSet,
    EndpointMaybeSet,
>;

/// The secrets of a sign-in that is under way. The browser keeps them in a cookie, so any member of
/// a fleet can finish a sign-in that another has begun.
#[derive(Serialize, Deserialize)]
pub struct Attempt {
    pub state: String,
    nonce: Nonce,
    verifier: PkceCodeVerifier,
}

pub struct Provider<'a> {
    settings: &'a Oidc,
    http: reqwest::Client,
    client: Client,
    metadata: CoreProviderMetadata,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Unreachable(anyhow::Error);

impl<'a> Provider<'a> {
    pub async fn discover(settings: &'a Oidc, url: &SecureUrl) -> Result<Self> {
        let ca = settings.ca.as_ref().map(|ca| ca.to_path_buf());
        let http = http::client(&settings.issuer.url, http::Options { ca }).await?;
        let issuer = IssuerUrl::new(settings.issuer.written.clone())?;
        let metadata =
            CoreProviderMetadata::discover_async(issuer, &|request| fetch(http.clone(), request))
                .await?;
        let id = ClientId::new(settings.client_id.to_string());
        let secret = client_secret(settings)?.map(ClientSecret::new);
        let methods = metadata.token_endpoint_auth_methods_supported();
        let takes_basic =
            methods.is_none_or(|all| all.iter().any(|it| it.as_ref() == "client_secret_basic"));
        let client = Client::from_provider_metadata(metadata.clone(), id, secret)
            .set_redirect_uri(RedirectUrl::new(url.join(CALLBACK))?)
            .set_auth_type(if takes_basic { AuthType::BasicAuth } else { AuthType::RequestBody });
        Ok(Self { settings, http, client, metadata })
    }

    /// Returns the provider's page to send the browser to, and what [`Self::finish`] needs.
    pub fn begin(&self) -> (String, Attempt) {
        let (challenge, verifier) = PkceCodeChallenge::new_random_sha256();
        let flow = CoreAuthenticationFlow::AuthorizationCode;
        let request = self.client.authorize_url(flow, CsrfToken::new_random, Nonce::new_random);
        let (page, state, nonce) =
            request.add_scopes(self.scopes()).set_pkce_challenge(challenge).url();
        (page.into(), Attempt { state: state.into_secret(), nonce, verifier })
    }

    /// Exchanges the provider's `code` for an ID token, and verifies that token's signature, issuer,
    /// audience, expiry and nonce.
    pub async fn finish(&self, attempt: Attempt, code: String) -> Result<Person> {
        let fetch = |request| fetch(self.http.clone(), request);
        let exchange = self.client.exchange_code(AuthorizationCode::new(code))?;
        let tokens = exchange.set_pkce_verifier(attempt.verifier).request_async(&fetch).await?;
        let id_token = tokens.id_token().context("the provider sent no ID token")?;
        let mut algorithms = self.metadata.id_token_signing_alg_values_supported().clone();
        algorithms.retain(|algorithm| *algorithm != CoreJwsSigningAlgorithm::None);
        let verifier = self.client.id_token_verifier().set_allowed_algs(algorithms);
        let verified =
            id_token.claims(&verifier, &attempt.nonce).context("the ID token is not valid")?;
        let mut claims = vec![serde_json::to_value(verified)?];

        // Some providers put the user's name and groups only in their user info.
        let Oidc { user_claim, groups_claim, .. } = self.settings;
        let is_complete =
            [user_claim, groups_claim].iter().all(|name| claim(&claims[0], name).is_some());
        let subject = Some(verified.subject().clone());
        if !is_complete
            && let Ok(request) = self.client.user_info(tokens.access_token().clone(), subject)
        {
            let info: Result<UserInfoClaims<OtherClaims, CoreGenderClaim>, _> =
                request.request_async(&fetch).await;
            match info {
                Ok(info) => claims.push(serde_json::to_value(info)?),
                Err(error) => tracing::warn!("cannot get the user info: {:#}", anyhow!(error)),
            }
        }
        person(self.settings, &claims)
    }

    fn scopes(&self) -> Vec<Scope> {
        if let Some(scopes) = &self.settings.scopes {
            return scopes
                .0
                .iter()
                .filter(|scope| *scope != "openid")
                .cloned()
                .map(Scope::new)
                .collect();
        }
        let mut scopes = vec![Scope::new("email".into()), Scope::new("profile".into())];
        if let Some(offered) = self.metadata.scopes_supported() {
            scopes.push(Scope::new(self.settings.groups_claim.clone()));
            scopes.retain(|scope| offered.contains(scope));
        }
        scopes
    }
}

pub fn client_secret(settings: &Oidc) -> Result<Option<String>, InvalidFile> {
    let Some(path) = &settings.client_secret_file else { return Ok(None) };
    let text = input::read_text(path, 4096)?;
    match Vec::from_iter(text.trim().lines())[..] {
        [secret] => Ok(Some(secret.to_owned())),
        _ => {
            Err(InvalidFile::new(path, None, "it must hold the client's secret, and nothing else"))
        }
    }
}

/// Reads the person from the first of the sets of `claims` that has each claim.
fn person(settings: &Oidc, claims: &[Value]) -> Result<Person> {
    let Oidc { user_claim, groups_claim, .. } = settings;
    let user = claims.iter().find_map(|claims| claim(claims, user_claim)?.as_str());
    let missing =
        || format!("the provider sent no claim `{user_claim}`; see `operators.oidc.user_claim`");
    let user =
        user.filter(|user| (1..=MAX_USER_BYTES).contains(&user.len())).with_context(missing)?;
    let is_unverified = |claims: &Value| claims["email_verified"] == false;
    if user_claim == "email" && claims.iter().any(is_unverified) {
        bail!("the provider has not verified the address {user}");
    }
    let groups = match claims.iter().find_map(|claims| claim(claims, groups_claim)) {
        Some(Value::Array(groups)) => {
            groups.iter().filter_map(Value::as_str).map(String::from).collect()
        }
        Some(Value::String(only)) => vec![only.clone()],
        Some(_) | None => Vec::new(),
    };
    Ok(Person { user: user.to_owned(), groups })
}

/// Finds a claim by its name, or by a path such as `realm_access.roles`.
fn claim<'a>(claims: &'a Value, name: &str) -> Option<&'a Value> {
    claims.get(name).or_else(|| name.split('.').try_fold(claims, |parent, part| parent.get(part)))
}

async fn fetch(client: reqwest::Client, request: HttpRequest) -> Result<HttpResponse, Unreachable> {
    let fetching = async {
        let mut request = reqwest::Request::try_from(request)?;
        let place = request.url().origin().ascii_serialization();
        ensure!(place.parse::<SecureUrl>().is_ok(), "{place} is plain http");
        *request.timeout_mut() = Some(TIMEOUT);
        let response = client.execute(request).await.map_err(http::cause);
        let response = response.with_context(|| format!("cannot reach {place}"))?;
        let mut answer = HttpResponse::default();
        *answer.status_mut() = response.status();
        answer.headers_mut().clone_from(response.headers());
        *answer.body_mut() = http::body(response, MAX_ANSWER_BYTES).await?;
        Ok(answer)
    };
    fetching.await.map_err(Unreachable)
}
