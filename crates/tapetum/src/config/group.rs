//! The `flags!` macro, which makes a group of flags, its `--help` and its partial layer from one declaration.

use std::ffi::OsStr;

use clap::builder::TypedValueParser;
use clap::{Arg, Command};

use super::usage;

/// A group of flags that can be merged from several sources.
pub trait Flags: Sized {
    /// What one source sets. It has a [`Slot`] for each flag, and a layer for each nested group.
    type Layer: Default;

    /// Changes the slot of the assignment's flag, if that flag is in this group.
    fn assign(layer: &mut Self::Layer, assignment: &Assignment<'_>);

    /// Takes each flag from `upper` if it is set there, and otherwise from `lower`.
    fn merge(lower: Self::Layer, upper: Self::Layer) -> Self::Layer;

    /// Gives its default to each flag that no source has set.
    fn resolve(layer: Self::Layer, command: &Command) -> Result<Self, clap::Error>;
}

/// One flag in one layer. A wrong value is kept as its error, which is reported only if no higher layer replaces it.
pub type Slot<T> = Option<Result<T, clap::Error>>;

/// The type of a field whose flag has values of type `V`: `V` itself, `Option<V>` or `Vec<V>`.
pub trait Holds<V>: Sized {
    /// Returns `None` if the field needs a value and there is none.
    fn from_values(values: Vec<V>) -> Option<Self>;

    /// A list grows, and any other field takes the later value.
    fn append(self, later: Self) -> Self {
        later
    }
}

impl<V> Holds<V> for V {
    fn from_values(mut values: Vec<V>) -> Option<Self> {
        values.pop()
    }
}

impl<V> Holds<V> for Option<V> {
    fn from_values(mut values: Vec<V>) -> Option<Self> {
        Some(values.pop())
    }
}

impl<V> Holds<V> for Vec<V> {
    fn from_values(values: Vec<V>) -> Option<Self> {
        Some(values)
    }

    fn append(mut self, later: Self) -> Self {
        self.extend(later);
        self
    }
}

#[derive(Clone, Copy)]
pub enum Change<'a> {
    Replace(&'a [String]),
    Append(&'a [String]),
    /// The flag has its default, whatever the lower layers say.
    Reset,
}

/// A change to one flag of a command.
pub struct Assignment<'a> {
    pub command: &'a Command,
    pub flag: &'a Arg,
    pub change: Change<'a>,
}

impl Assignment<'_> {
    pub fn store<P, T>(&self, slot: &mut Slot<T>, parser: P)
    where
        P: TypedValueParser,
        T: Holds<P::Value>,
    {
        let value = self.parse(parser);
        *slot = Some(match (self.change, slot.take()) {
            (Change::Append(_), Some(earlier)) => {
                earlier.and_then(|earlier| Ok(earlier.append(value?)))
            }
            _ => value,
        });
    }

    fn parse<P, T>(&self, parser: P) -> Result<T, clap::Error>
    where
        P: TypedValueParser,
        T: Holds<P::Value>,
    {
        let fewest_values = self.flag.get_num_args().unwrap_or_default().min_values();
        let words: Vec<&OsStr> = match self.change {
            Change::Replace(words) | Change::Append(words) if words.len() < fewest_values => {
                return Err(usage::missing_value(self.command, self.flag));
            }
            Change::Replace(words) | Change::Append(words) => {
                words.iter().map(OsStr::new).collect()
            }
            Change::Reset => {
                let defaults = self.flag.get_default_values();
                defaults.iter().map(|word| word.as_os_str()).collect()
            }
        };
        let values = words
            .into_iter()
            .map(|word| parser.parse_ref(self.command, Some(self.flag), word))
            .collect::<Result<_, _>>()?;
        T::from_values(values).ok_or_else(|| usage::missing_flags(self.command, &[self.flag]))
    }
}

/// The default of the flag that belongs to the field named `field`.
pub fn default_value<P, T>(command: &Command, field: &str, parser: P) -> Result<T, clap::Error>
where
    P: TypedValueParser,
    T: Holds<P::Value>,
{
    let flag = command
        .get_arguments()
        .find(|flag| flag.get_id() == field)
        .expect("the command was derived from the group that has this field");
    let reset = Assignment {
        command,
        flag,
        change: Change::Reset,
    };
    reset.parse(parser)
}

/// Declares a struct that implements both `clap::Args` and [`Flags`].
///
/// A field is written as for clap, with `=> PARSER` after its type. Nested groups follow in a `groups` block. clap cannot
/// merge sources itself, because a parsed struct does not tell a value that was given from a default.
macro_rules! flags {
    (
        $(#[$($attribute:tt)*])*
        $visibility:vis struct $name:ident {
            $(
                $(#[$($field_attribute:tt)*])*
                $field_visibility:vis $field:ident: $type:ty => $parser:expr,
            )*
        }
        $(groups {
            $($group_visibility:vis $group:ident: $group_type:ty,)*
        })?
    ) => {
        #[derive(clap::Args)]
        $(#[$($attribute)*])*
        $visibility struct $name {
            $(
                $(#[$($field_attribute)*])*
                #[arg(value_parser = $parser)]
                $field_visibility $field: $type,
            )*
            $($(
                #[command(flatten)]
                $group_visibility $group: $group_type,
            )*)?
        }

        const _: () = {
            use $crate::config::group::{Assignment, Flags, Slot, default_value};

            #[derive(Default)]
            $visibility struct Layer {
                $($field: Slot<$type>,)*
                $($($group: <$group_type as Flags>::Layer,)*)?
            }

            impl Flags for $name {
                type Layer = Layer;

                fn assign(layer: &mut Layer, assignment: &Assignment<'_>) {
                    $(if assignment.flag.get_id() == stringify!($field) {
                        assignment.store(&mut layer.$field, $parser);
                    })*
                    $($(<$group_type>::assign(&mut layer.$group, assignment);)*)?
                }

                fn merge(lower: Layer, upper: Layer) -> Layer {
                    Layer {
                        $($field: upper.$field.or(lower.$field),)*
                        $($($group: <$group_type>::merge(lower.$group, upper.$group),)*)?
                    }
                }

                fn resolve(layer: Layer, command: &clap::Command) -> Result<Self, clap::Error> {
                    Ok(Self {
                        $($field: match layer.$field {
                            Some(value) => value?,
                            None => default_value(command, stringify!($field), $parser)?,
                        },)*
                        $($($group: <$group_type>::resolve(layer.$group, command)?,)*)?
                    })
                }
            }
        };
    };
}

pub(crate) use flags;
