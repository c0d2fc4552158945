//! More codecs, and codecs that are built from others.

mod delimited;
#[cfg(feature = "json")]
mod json;
mod switch;
#[cfg(feature = "tokio-codec")]
mod tokio;

pub use self::delimited::Delimited;
#[cfg(feature = "json")]
pub use self::json::Json;
pub use self::switch::{Either, First, Second, Switch};
#[cfg(feature = "tokio-codec")]
pub use self::tokio::Tokio;

/// In the `Codec` of a wrapper, leaves the protocol's own rules to the codec in this field.
macro_rules! forward_duties {
    ($field:ident) => {
        fn duty(&mut self) -> Option<pinloop::codec::Duty> {
            self.$field.duty()
        }

        fn patience(&self) -> Option<std::time::Duration> {
            self.$field.patience()
        }

        fn overdue(&mut self) -> pinloop::codec::Duty {
            self.$field.overdue()
        }

        fn shutting_down(&mut self) -> bool {
            self.$field.shutting_down()
        }

        fn goodbye(&mut self, why: &pinloop::Exit, output: &mut Vec<u8>) {
            self.$field.goodbye(why, output);
        }
    };
}

pub(crate) use forward_duties;
