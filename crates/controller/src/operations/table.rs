//! The list of all operations. The control socket, the API's routes and the OpenAPI document are
//! all built from this list.

use schemars::{Schema, SchemaGenerator};
use serde_json::Value;

use super::{
    Actor, Error, Method, Operation, Operations, Reach, Reply, Role, bulk, enrol, files, gate,
    incidents, join_keys, lists, logins, members, mutes, orders, pending, sessions, sheet,
    sign_ins, tokens,
};

/// One operation in the list: its name, role and route, and functions that run it with JSON input
/// and output.
#[derive(Clone, Copy)]
pub struct Entry {
    pub name: &'static str,
    pub role: Role,
    pub reach: Reach,
    pub method: Method,
    pub path: &'static str,
    pub run: fn(&Operations, &Actor, Value) -> Result<String, Error>,
    /// Reads the input from the query of a URL.
    pub input_of_query: fn(&str) -> Result<Value, Error>,
    pub input_schema: fn(&mut SchemaGenerator) -> Schema,
    pub output_schema: fn(&mut SchemaGenerator) -> Schema,
}

pub fn all() -> Vec<Entry> {
    vec![
        entry::<lists::GetStatus>(),
        entry::<lists::ListBranches>(),
        entry::<lists::GetBranch>(),
        entry::<lists::ListHistory>(),
        entry::<lists::ListAudit>(),
        entry::<orders::Acknowledge>(),
        entry::<orders::Clear>(),
        entry::<orders::Summon>(),
        entry::<incidents::ListIncidents>(),
        entry::<bulk::AcknowledgeMany>(),
        entry::<bulk::ClearMany>(),
        entry::<bulk::SummonMany>(),
        entry::<mutes::CreateMute>(),
        entry::<mutes::ListMutes>(),
        entry::<mutes::Unmute>(),
        entry::<gate::CheckGate>(),
        entry::<logins::PrepareLogin>(),
        entry::<logins::LogIn>(),
        entry::<logins::NoteLogin>(),
        entry::<sessions::ListSessions>(),
        entry::<sessions::GetRecording>(),
        entry::<sign_ins::WhoAmI>(),
        entry::<sign_ins::SignOut>(),
        entry::<sign_ins::SignOutUser>(),
        entry::<enrol::Enroll>(),
        entry::<enrol::Replace>(),
        entry::<enrol::Revoke>(),
        entry::<enrol::Rename>(),
        entry::<enrol::Rotate>(),
        entry::<enrol::RotateAll>(),
        entry::<sheet::EnrollSheet>(),
        entry::<join_keys::CreateJoinKey>(),
        entry::<join_keys::ListJoinKeys>(),
        entry::<join_keys::RevokeJoinKey>(),
        entry::<pending::ListPending>(),
        entry::<pending::Approve>(),
        entry::<pending::Reject>(),
        entry::<files::Export>(),
        entry::<files::Import>(),
        entry::<files::Backup>(),
        entry::<files::Restore>(),
        entry::<members::ListMembers>(),
        entry::<members::Retire>(),
        entry::<members::Migrate>(),
        entry::<members::AcceptConfig>(),
        entry::<tokens::CreateToken>(),
        entry::<tokens::ListTokens>(),
        entry::<tokens::RevokeToken>(),
    ]
}

/// The operations that the API offers.
pub fn of_api() -> impl Iterator<Item = Entry> {
    all().into_iter().filter(|entry| entry.method != Method::Local)
}

fn entry<O: Operation>() -> Entry {
    Entry {
        name: O::NAME,
        role: O::ROLE,
        reach: O::REACH,
        method: O::ROUTE.0,
        path: O::ROUTE.1,
        run: |operations, actor, input| {
            let reply =
                operations.run::<O>(actor, serde_json::from_value(input).map_err(Error::invalid)?);
            let json =
                reply.and_then(|reply| serde_json::to_string(&reply).map_err(Error::invalid));
            if O::ROLE == Role::Admin {
                vsup_host::sys::release_free_memory();
            }
            json
        },
        input_of_query: |query| {
            let input: O = serde_html_form::from_str(query).map_err(Error::invalid)?;
            serde_json::to_value(input).map_err(Error::invalid)
        },
        input_schema: O::json_schema,
        output_schema: SchemaGenerator::subschema_for::<Reply<O::Output>>,
    }
}
