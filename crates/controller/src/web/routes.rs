//! The list of the console's paths. Only what is listed here is served, and only to an actor with
//! the role that is listed beside it.
//!
//! No path has a subdirectory, so the pages' relative links still work when a proxy serves the
//! console under a path prefix.

use crate::operations::Role;

#[derive(Clone, Copy, Debug)]
pub struct Route {
    pub method: &'static str,
    pub path: &'static str,
    pub target: Target,
}

#[derive(Clone, Copy, Debug)]
pub enum Target {
    /// Served to anyone, since it is needed to sign in. It tells nothing of the fleet.
    Public(Public),
    /// Read from the store, for an actor who has this role on some branch.
    Page(Role, Page),
    /// Taken only from the console's own pages, and from an actor who has this role.
    Action(Role, Action),
}

#[derive(Clone, Copy, Debug)]
pub enum Public {
    Asset { content_type: &'static str, text: &'static str },
    SignIn,
    Callback,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Page {
    Overview,
    Branch,
    Incidents,
    Mutes,
    OrderForMany,
    Audit,
    Csv,
    Json,
    Metrics,
    Sessions,
    Pending,
    Replay,
    Recording,
    Terminal,
    EmulatorScript,
    EmulatorStyle,
    Confirm,
}

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Order(Order),
    OrderForMany,
    Unmute,
    Approve,
    Reject,
    OpenTerminal,
    Confirm,
    SignOut,
}

#[derive(Clone, Copy, Debug)]
pub enum Order {
    Acknowledge,
    Summon,
    Clear,
}

pub const SCRIPT: &str = "text/javascript; charset=utf-8";
pub const STYLE: &str = "text/css; charset=utf-8";

pub const ALL: &[Route] = &[
    asset("/console.css", STYLE, include_str!("assets/console.css")),
    asset("/console.js", SCRIPT, include_str!("assets/console.js")),
    asset("/terminal.js", SCRIPT, include_str!("assets/terminal.js")),
    asset("/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    get("/signin", Target::Public(Public::SignIn)),
    get("/callback", Target::Public(Public::Callback)),
    page("/", Role::Viewer, Page::Overview),
    page("/branch", Role::Viewer, Page::Branch),
    page("/incidents", Role::Viewer, Page::Incidents),
    page("/mutes", Role::Viewer, Page::Mutes),
    page("/order", Role::Operator, Page::OrderForMany),
    page("/audit", Role::Viewer, Page::Audit),
    page("/branches.csv", Role::Viewer, Page::Csv),
    page("/branches.json", Role::Viewer, Page::Json),
    page("/metrics", Role::Viewer, Page::Metrics),
    page("/sessions", Role::Viewer, Page::Sessions),
    page("/pending", Role::Viewer, Page::Pending),
    page("/confirm", Role::Viewer, Page::Confirm),
    page("/replay", Role::Operator, Page::Replay),
    page("/recording", Role::Operator, Page::Recording),
    page("/terminal", Role::Operator, Page::Terminal),
    page("/xterm.js", Role::Operator, Page::EmulatorScript),
    page("/xterm.css", Role::Operator, Page::EmulatorStyle),
    get("/terminal.ws", Target::Action(Role::Operator, Action::OpenTerminal)),
    post("/ack", Role::Operator, Action::Order(Order::Acknowledge)),
    post("/summon", Role::Operator, Action::Order(Order::Summon)),
    post("/clear", Role::Operator, Action::Order(Order::Clear)),
    post("/order", Role::Operator, Action::OrderForMany),
    post("/unmute", Role::Operator, Action::Unmute),
    post("/approve", Role::Admin, Action::Approve),
    post("/reject", Role::Admin, Action::Reject),
    post("/confirm", Role::Viewer, Action::Confirm),
    post("/signout", Role::Viewer, Action::SignOut),
];

const fn get(path: &'static str, target: Target) -> Route {
    Route { method: "GET", path, target }
}

const fn asset(path: &'static str, content_type: &'static str, text: &'static str) -> Route {
    get(path, Target::Public(Public::Asset { content_type, text }))
}

const fn page(path: &'static str, role: Role, page: Page) -> Route {
    get(path, Target::Page(role, page))
}

const fn post(path: &'static str, role: Role, action: Action) -> Route {
    Route { method: "POST", path, target: Target::Action(role, action) }
}
