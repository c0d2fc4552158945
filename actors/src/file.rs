//! Sending a file whose length has been announced.

pub use pinloop::Extent;
