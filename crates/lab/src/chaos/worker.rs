//! The Rust worker: the reference implementation of [`super::protocol`].

use std::os::fd::AsFd;
use std::time::Duration;

use agemem_client::{
    AppendOptions, Client, ClientOptions, Cursor, Error, Freshness, Level, MemoryFilter,
    MemoryUpdate, NewMemory, SessionFilter,
};
use anyhow::Result;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;

use super::protocol::{CANCELLED_ERROR, CallName, Request, Response, decode_value, encode_value};

pub(crate) async fn run_worker(options_json: &str) -> Result<()> {
    let client = Client::new(ClientOptions::from_json(options_json.as_bytes())?.resolve_config()?)?;
    let input = pipe::Receiver::from_owned_fd(std::io::stdin().as_fd().try_clone_to_owned()?)?;
    let mut output = pipe::Sender::from_owned_fd(std::io::stdout().as_fd().try_clone_to_owned()?)?;
    let (sender, mut receiver) = mpsc::unbounded_channel();
    sender.send(Response::default())?;
    let read_requests = async {
        let mut lines = BufReader::new(input).lines();
        while let Some(line) = lines.next_line().await? {
            let (request, client, sender) =
                (serde_json::from_str(&line)?, client.clone(), sender.clone());
            tokio::spawn(async move { sender.send(execute_request(&client, &request).await).ok() });
        }
        anyhow::Ok(())
    };
    let write_responses = async {
        let (mut responses, mut buffer) = (Vec::new(), Vec::new());
        while receiver.recv_many(&mut responses, 256).await > 0 {
            buffer.clear();
            for response in responses.drain(..) {
                serde_json::to_writer(&mut buffer, &response)?;
                buffer.push(b'\n');
            }
            output.write_all(&buffer).await?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        result = read_requests => result,
        result = write_responses => result,
    }
}

pub(super) async fn execute_request(client: &Client, request: &Request) -> Response {
    let mut response = Response { id: request.id, ..Response::default() };
    let timeout = request.cancel_after_ms.map_or(Duration::MAX, Duration::from_millis);
    match tokio::time::timeout(timeout, call_client(client, request, &mut response)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            response.error = Some(error.kind().get_class_name());
            response.message = Some(error.to_string());
        }
        Err(_) => response.error = Some(CANCELLED_ERROR.into()),
    }
    response
}

async fn call_client(
    unscoped: &Client,
    request: &Request,
    response: &mut Response,
) -> agemem_client::Result<()> {
    let client = match &request.owner {
        Some(owner) => &unscoped.with_owner(owner)?,
        None => unscoped,
    };
    let session = client.session(&request.key)?;
    let (new_owner, prefix) =
        (request.new_owner.as_deref().unwrap_or_default(), request.prefix.clone());
    let cursor = request.cursor.as_deref().map(str::parse::<Cursor>).transpose()?;
    let require_cursor = || cursor.as_ref().ok_or(Error::Invalid("cursor is required".into()));
    let (mut entries, row) =
        (request.values.iter().copied().map(encode_value), request.row.map(encode_value));
    let (level, freshness) = match request.cached {
        true => (Level::Cached, Freshness::Cached),
        false => (Level::Strict, Freshness::Strict),
    };
    let limit = request.limit.unwrap_or(usize::MAX);
    match request.call {
        CallName::Append => {
            let options = AppendOptions {
                expected: cursor,
                row: row.map(Into::into),
                ..AppendOptions::default()
            };
            response.cursor = Some(session.append_with(entries, options).await?.to_string());
        }
        CallName::Tail => {
            let tail = session.tail(limit, cursor.map_or(level, Level::At)).await?;
            response.values = tail.entries.iter().map(|entry| decode_value(entry)).collect();
            response.cursor = Some(tail.cursor.to_string());
        }
        CallName::Follow => {
            let mut follower = session.follow(cursor.as_ref()).await?;
            while response.values.len() < limit {
                response.values.push(decode_value(&follower.receive_entry().await?.body));
            }
        }
        CallName::Pop => response.values.extend(session.pop().await?.as_deref().map(decode_value)),
        CallName::Clear => session.clear().await?,
        CallName::Truncate => _ = session.truncate(require_cursor()?).await?,
        CallName::Replace => _ = session.replace(require_cursor()?, entries).await?,
        CallName::Erase => response.existed = Some(session.erase().await?),
        CallName::SetOwner => _ = session.set_owner(new_owner).await?,
        CallName::SetRow => {
            session.set_row(row.unwrap_or_default().as_bytes(), request.version).await?;
        }
        CallName::Row => {
            if let Some(row) = session.row(freshness).await? {
                response.values.push(decode_value(&row.json));
                response.version = Some(row.version);
            }
        }
        CallName::ListSessions => {
            for info in client.sessions(&SessionFilter { prefix, ..Default::default() }).await? {
                response.ids.push(info.id);
                response.values.extend(info.row.map(|row| decode_value(&row.json)));
            }
        }
        CallName::Remember => {
            let (id, content) = (Some(request.key.clone()), entries.next().unwrap_or_default());
            client.remember(NewMemory { id, ..NewMemory::new(content) }).await?;
        }
        CallName::Update => {
            let update = MemoryUpdate { content: entries.next(), ..Default::default() };
            client.update(&request.key, &update).await?;
        }
        CallName::Recall => {
            let memory = client.recall(&request.key, freshness).await?;
            response.values.extend(memory.map(|memory| decode_value(memory.content.as_bytes())));
        }
        CallName::Forget => response.existed = Some(client.forget(&request.key).await?),
        CallName::SetMemoryOwner => _ = client.set_memory_owner(&request.key, new_owner).await?,
        CallName::ListMemories | CallName::Search => {
            let filter = MemoryFilter { prefix, ..Default::default() };
            let memories = match request.call {
                CallName::Search => client.search_memories("padding", &filter).await?,
                _ => client.list(&filter).await?,
            };
            for memory in memories {
                response.values.push(decode_value(memory.content.as_bytes()));
                response.ids.push(memory.id);
            }
        }
        CallName::EraseOwner => {
            let erased = unscoped.erase_owner(request.owner.as_deref().unwrap_or_default()).await?;
            response.existed = Some(erased.sessions + erased.memories > 0);
        }
    }
    Ok(())
}
