//! A macro that gives each public field of a config a setter, as in `Limits::default().lag(1024)`.

/// In an `impl`, a method for each field, with the field's name.
macro_rules! setters {
    ($($field:ident: $type:ty),* $(,)?) => {$(
        #[doc = concat!("Sets [`", stringify!($field), "`](#structfield.", stringify!($field), ").")]
        #[must_use]
        pub fn $field(self, $field: $type) -> Self {
            Self { $field: $field.into(), ..self }
        }
    )*};
}

pub(crate) use setters;
