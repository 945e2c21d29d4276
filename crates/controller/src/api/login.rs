//! The API's one WebSocket, which carries an SSH connection to a branch.

use axum::extract::Request;
use axum::response::Response;
use futures_util::SinkExt;
use tokio_tungstenite::tungstenite::Message;

use super::{Service, Visit};
use crate::logins::attended::{self, Attended};
use crate::logins::websocket;
use crate::operations::Error;

pub async fn answer(
    service: &Service,
    Visit { actor, origin }: Visit,
    name: String,
    request: Request,
) -> Result<Response, Error> {
    attended::require_operator(service, &actor, &name).await?;
    let acceptance = websocket::acceptance(&request)?;
    let (login, stream) = Attended::open(service, actor, &origin, name).await?;
    websocket::spawn(request, async move |mut socket| {
        if let Some(notice) = &login.notice {
            let _ = socket.send(Message::text(notice)).await;
        }
        let (from_box, to_box) = tokio::io::split(stream);
        let notice = tokio::select! {
            _ = websocket::carry(&mut socket, from_box, to_box, |_| {}) => None,
            why = login.right_ended() => Some(why),
        };
        drop(login);
        websocket::close(socket, notice).await;
    });
    Ok(acceptance)
}
