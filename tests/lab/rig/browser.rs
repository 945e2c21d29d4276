//! A real headless Chromium, driven through WebDriver.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use super::{DIR, Host, Process, TIMEOUT, finish, until, until_ok};

const DRIVER: &str = "http://127.0.0.1:9515";

pub struct Browser {
    host: Host,
    session: String,
    _driver: Process,
}

impl Browser {
    pub const ENTER: &str = "\u{e007}";
    pub const TAB: &str = "\u{e004}";

    pub fn start(host: Host, width: u32, is_dark: bool) -> Self {
        // Chromium drops its requests when an address of its host comes into use.
        until("the host's addresses", || host.sh("ip address show tentative").is_empty());
        let mut driver = host.command("chromedriver");
        let driver = Process::start(
            "chromedriver",
            driver.arg("--port=9515").env("HOME", DIR).env("TMPDIR", DIR),
        );
        until("the driver", || host.sh("ss -Hltn").contains(":9515 "));
        // The lab runs as root, where Chromium has no sandbox.
        let arguments = "--headless --no-sandbox --disable-gpu --disable-dev-shm-usage --no-proxy-server \
                         --disable-background-networking --disable-component-update";
        let options = json!({"args": arguments.split(' ').collect::<Vec<_>>()});
        let wanted = json!({"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "ALL"}, "acceptInsecureCerts": true});
        let mut browser = Self { host, session: String::new(), _driver: driver };
        let session = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser.resize(width);
        let scheme = json!({"name": "prefers-color-scheme", "value": if is_dark { "dark" } else { "light" }});
        browser.devtools("Emulation.setEmulatedMedia", json!({"features": [scheme]}));
        browser.devtools(
            "Browser.grantPermissions",
            json!({"permissions": ["clipboardReadWrite", "clipboardSanitizedWrite"]}),
        );
        browser
    }

    /// A browser whose every request bears the token of `caller`.
    pub fn with_token(caller: &super::Caller, width: u32) -> Self {
        let browser = Self::start(caller.host, width, false);
        browser.devtools("Network.enable", json!({}));
        let headers = json!({"Authorization": format!("Bearer {}", caller.token)});
        browser.devtools("Network.setExtraHTTPHeaders", json!({"headers": headers}));
        browser
    }

    /// Opens a page of the console at its default address.
    #[track_caller]
    pub fn visit(&self, page: &str) {
        self.open(&format!("{}/{page}", super::LOCAL_URL));
    }

    /// Clicks a form's button, once that no longer counts as the second tap on the last one.
    #[track_caller]
    pub fn submit(&self, selector: &str) {
        until("the last tap to be over", || {
            self.value("Date.now() - sessionStorage.submitted < 750") == false
        });
        self.click(selector);
    }

    #[track_caller]
    pub fn back(&self) {
        self.post("/back", json!({}));
    }

    pub fn resize(&self, width: u32) {
        let screen =
            json!({"width": width, "height": 850, "deviceScaleFactor": 1, "mobile": width < 500});
        self.devtools("Emulation.setDeviceMetricsOverride", screen);
    }

    #[track_caller]
    pub fn open(&self, url: &str) {
        self.post("/url", json!({"url": url}));
    }

    /// The value of an expression, or of the promise that it gives.
    #[track_caller]
    pub fn value(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    /// Empty if there is no such element.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let text = self.value(&format!("document.querySelector({})?.innerText", json!(selector)));
        text.as_str().unwrap_or_default().into()
    }

    #[track_caller]
    pub fn until_text(&self, selector: &str, wanted: &str) {
        until_ok(&format!("{wanted:?} in {selector}"), TIMEOUT, || {
            self.text(selector).contains(wanted).then_some(()).ok_or_else(|| self.text("body"))
        });
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        let found = self.post("/element", json!({"using": "css selector", "value": selector}));
        let element = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.post(&format!("/element/{element}/click"), json!({}));
    }

    /// Types the keys into whatever has the focus.
    #[track_caller]
    pub fn press(&self, keys: &str) {
        let strokes = keys.chars().flat_map(|key| {
            ["keyDown", "keyUp"].map(|stroke| json!({"type": stroke, "value": key}))
        });
        let keyboard =
            json!({"type": "key", "id": "keyboard", "actions": strokes.collect::<Vec<_>>()});
        self.post("/actions", json!({"actions": [keyboard]}));
    }

    /// Puts `text` on the clipboard, and presses Ctrl+V.
    #[track_caller]
    pub fn paste(&self, text: &str) {
        self.value(&format!("navigator.clipboard.writeText({})", json!(text)));
        let control = "\u{e009}";
        let strokes = [("keyDown", control), ("keyDown", "v"), ("keyUp", "v"), ("keyUp", control)];
        let strokes = strokes.map(|(stroke, key)| json!({"type": stroke, "value": key}));
        let keyboard = json!({"type": "key", "id": "keyboard", "actions": strokes});
        self.post("/actions", json!({"actions": [keyboard]}));
    }

    /// What the browser has complained of since this was last called.
    pub fn complaints(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"}))
    }

    /// Saves a screenshot, if `VSUP_PICTURES` names a directory for it.
    pub fn take_picture(&self, name: &str) {
        if let Ok(directory) = std::env::var("VSUP_PICTURES") {
            let picture = self.devtools("Page.captureScreenshot", json!({}));
            let bytes = BASE64_STANDARD.decode(picture["data"].as_str().unwrap()).unwrap();
            std::fs::write(format!("{directory}/{name}.png"), bytes).unwrap();
        }
    }

    fn devtools(&self, command: &str, parameters: Value) -> Value {
        self.post("/goog/cdp/execute", json!({"cmd": command, "params": parameters}))
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        let mut curl = self.host.command("curl");
        curl.args(["-sS", "--noproxy", "*", "--json", &body.to_string()]);
        let answer: Value = finish(curl.arg(format!("{DRIVER}/session{}{path}", self.session)))
            .succeeded()
            .parse()
            .unwrap();
        assert!(answer["value"].get("error").is_none(), "{path} {body}: {answer}");
        answer["value"].clone()
    }
}
