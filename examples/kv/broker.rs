//! The channels. One actor has them all, so that a client's messages to different channels stay
//! in order. Each is a [`Group`], which evicts a subscriber that stops reading.

use ahash::AHashMap;
use pinloop::codec::Encoded;
use pinloop::{Actor, Addr, Context, Group, Reply};

use crate::resp::Resp;
use crate::shard::Key;

pub enum Message {
    /// Is answered with the number of subscribers that got it.
    Publish(Key, Encoded<Resp>, Reply<usize>),
    Join(Vec<Key>, Addr<Encoded<Resp>>, Reply<()>),
    Leave(Vec<Key>, Addr<Encoded<Resp>>, Option<Reply<()>>),
}

#[derive(Default)]
pub struct Broker {
    channels: AHashMap<Key, Group<Encoded<Resp>>>,
}

impl Actor for Broker {
    type Message = Message;

    fn message(&mut self, message: Message, _: &mut Context<Self>) {
        match message {
            Message::Publish(channel, news, reply) => {
                match self.channels.get(&channel).map_or(Ok(0), |group| group.publish(news)) {
                    Ok(reached) => reply.send(reached),
                    Err(refused) => reply.fail(refused.reason),
                }
            }
            Message::Join(channels, subscriber, reply) => {
                for channel in channels {
                    self.channels.entry(channel).or_default().join(subscriber.clone());
                }
                reply.send(());
            }
            Message::Leave(channels, subscriber, reply) => {
                for channel in channels {
                    let Some(group) = self.channels.get(&channel) else { continue };
                    group.leave(&subscriber);
                    if group.is_empty() {
                        self.channels.remove(&channel);
                    }
                }
                reply.into_iter().for_each(|reply| reply.send(()));
            }
        }
    }
}
