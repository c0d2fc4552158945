//! Room membership and history. One actor owns both, so all members see events in one order.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::time::UNIX_EPOCH;

use pinloop::codec::Encoded;
use pinloop::{Actor, ActorId, Addr, Context, Group};
use pinloop_actors::websocket::{Message, WebSocket};
use serde::Serialize;

use crate::names;

/// The most messages that are retained, over all rooms.
const MAX_HISTORY: usize = 10_000;
/// The most messages that a client receives from the history when it joins.
const MAX_REPLAY: usize = 100;

pub enum Command {
    Join { room: String, name: String, key: String, client: Addr<Notice> },
    Say { from: ActorId, id: String, text: String },
    Leave(ActorId),
}

#[derive(Clone)]
pub enum Notice {
    /// A [`ServerEvent`], encoded once for the whole room.
    Event(Encoded<WebSocket>),
    NameTaken,
    /// Another connection has joined with the same name and key.
    Replaced,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum ServerEvent<'a> {
    Welcome { present: Vec<&'a str>, history: Vec<&'a ChatMessage> },
    Joined { name: &'a str },
    Said(&'a ChatMessage),
    Left { name: &'a str },
    Pong,
}

#[derive(Serialize)]
pub struct ChatMessage {
    #[serde(skip)]
    room: String,
    id: String,
    name: String,
    text: String,
    /// Milliseconds since the Unix epoch.
    time: u128,
}

#[derive(Default)]
pub struct Rooms {
    rooms: HashMap<String, Room>,
    memberships: HashMap<ActorId, Membership>,
    /// Oldest first. It is not in [`Room`], because a room is removed while all its members are
    /// disconnected.
    history: VecDeque<ChatMessage>,
}

#[derive(Default)]
struct Room {
    group: Group<Notice>,
    /// Keyed by [`names::fold_name`].
    members: BTreeMap<String, Member>,
}

struct Member {
    name: String,
    key: String,
    client: Addr<Notice>,
}

struct Membership {
    room: String,
    name: String,
}

impl Actor for Rooms {
    type Message = Command;

    fn message(&mut self, command: Command, cx: &mut Context<Self>) {
        match command {
            Command::Join { room, name, key, client } => {
                self.add_member(room, Member { name, key, client }, cx);
            }
            Command::Say { from, id, text } => self.post_message(from, id, text),
            Command::Leave(client) => self.remove_member(client),
        }
    }
}

impl Rooms {
    fn add_member(&mut self, room: String, member: Member, cx: &mut Context<Self>) {
        let (folded, client) = (names::fold_name(&member.name), member.client.clone());
        // A send fails only if the client has ended, which the watch reports.
        if let Some(holder) = self.rooms.get(&room).and_then(|room| room.members.get(&folded)) {
            if holder.key != member.key {
                return drop(client.send(Notice::NameTaken));
            }
            drop(holder.client.send(Notice::Replaced));
            self.remove_member(holder.client.id());
        }
        let newest_first = self.history.iter().rev().filter(|message| message.room == room);
        let mut history: Vec<_> = newest_first.take(MAX_REPLAY).collect();
        history.reverse();

        let membership = Membership { room, name: member.name.clone() };
        let room = self.rooms.entry(membership.room.clone()).or_default();
        room.publish_event(ServerEvent::Joined { name: &membership.name });
        room.members.insert(folded, member);
        let present = room.members.values().map(|member| member.name.as_str()).collect();
        drop(client.send(ServerEvent::Welcome { present, history }.to_notice()));

        let id = client.id();
        cx.watch(&client, move |_| Command::Leave(id));
        room.group.join(client);
        self.memberships.insert(id, membership);
    }

    fn post_message(&mut self, from: ActorId, id: String, text: String) {
        let Some(Membership { room, name }) = self.memberships.get(&from) else { return };
        let time = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis();
        let message = ChatMessage { room: room.clone(), id, name: name.clone(), text, time };
        self.rooms[room].publish_event(ServerEvent::Said(&message));
        if self.history.len() == MAX_HISTORY {
            self.history.pop_front();
        }
        self.history.push_back(message);
    }

    fn remove_member(&mut self, client: ActorId) {
        let Some(membership) = self.memberships.remove(&client) else { return };
        let Some(room) = self.rooms.get_mut(&membership.room) else { return };
        if let Some(member) = room.members.remove(&names::fold_name(&membership.name)) {
            room.group.leave(&member.client);
        }
        room.publish_event(ServerEvent::Left { name: &membership.name });
        if room.members.is_empty() {
            self.rooms.remove(&membership.room);
        }
    }
}

impl Room {
    fn publish_event(&self, event: ServerEvent) {
        if let Err(refused) = self.group.publish(event.to_notice()) {
            tracing::warn!(%refused, "cannot publish an event to a room");
        }
    }
}

impl ServerEvent<'_> {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("an event has only strings and integers")
    }

    fn to_notice(&self) -> Notice {
        let frame = Encoded::new(&mut WebSocket::default(), Message::Text(&self.to_json()));
        Notice::Event(frame.expect("any text is a valid message"))
    }
}
