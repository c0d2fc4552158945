//! What every example server shares: its options, its log, and running until a signal.
#![allow(dead_code, reason = "each example uses a part")]

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use pinloop::{Address, Builder, Runtime};

pub type Result<T> = std::result::Result<T, Box<dyn Error>>;

#[derive(Parser)]
#[command(about = None, long_about = None)]
pub struct Options<Extra: clap::Args = NoExtra> {
    /// The address to listen on. Port 0 picks a free port
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7000")]
    pub listen: String,
    /// The number of loops [default: one for each CPU]
    #[arg(long, value_name = "N")]
    pub loops: Option<usize>,
    /// The number of pool workers [default: two for each CPU, and at least four]
    #[arg(long, value_name = "N")]
    pub workers: Option<usize>,
    #[command(flatten)]
    pub extra: Extra,
}

#[derive(clap::Args)]
pub struct NoExtra {}

/// Starts a runtime, has `start` listen on it, and serves until SIGINT or SIGTERM.
pub fn serve<Extra: clap::Args>(
    start: impl FnOnce(&Runtime, Options<Extra>) -> Result<Address>,
) -> ExitCode {
    run(|| {
        let options = Options::<Extra>::parse();
        let mut runtime = options.runtime()?;
        runtime.catch_signals()?;
        println!("listening on {}", start(&runtime, options)?);
        runtime.run_until_signal()?;
        Ok(())
    })
}

/// Logs to standard error, and reports there if `main` fails.
pub fn run(main: impl FnOnce() -> Result<()>) -> ExitCode {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    main().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

impl<Extra: clap::Args> Options<Extra> {
    pub fn runtime(&self) -> Result<Runtime> {
        Ok(self.builder().build()?)
    }

    pub fn builder(&self) -> Builder {
        let mut builder = Runtime::builder();
        if let Some(loops) = self.loops {
            builder = builder.loops(loops);
        }
        if let Some(workers) = self.workers {
            builder = builder.workers(workers);
        }
        builder
    }
}
