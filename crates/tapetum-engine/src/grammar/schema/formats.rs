//! Patterns for the values of `format` that validators check. Each leaves out the rare forms on
//! which validators and parsers disagree.

/// This matches a day of the Gregorian calendar from the year 1 on.
const DATE: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-",
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    // A leap year is a multiple of 4 that does not end in 00, or a multiple of 400.
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)",
);
/// Many parsers refuse a leap second, or a lower-case `z`.
const TIME: &str = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
const OCTET: &str = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])";
const HEX: &str = "[0-9A-Fa-f]";
/// A label of a host's name has at most 63 characters.
const LABEL: &str = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?";
/// Two hyphens in a row may mark an encoded label.
const PLAIN_LABEL: &str = "[a-z0-9](?:-?[a-z0-9]){0,30}";
/// What RFC 3986 calls unreserved characters and sub-delimiters, as the inside of a class.
const URI_SAFE: &str = r"A-Za-z0-9._~!$&'()*+,;=\-";
const JSON_POINTER: &str = "(?:/(?:[^/~]|~[01])*)*";

/// Returns `None` for a format that is only an annotation.
pub fn pattern(format: &str) -> Option<String> {
    let pattern = match format {
        "date" => DATE.to_owned(),
        "time" => TIME.to_owned(),
        "date-time" => format!("{DATE}T{TIME}"),
        "duration" => duration(),
        "email" | "idn-email" => email(),
        "name-email" => format!("(?:[A-Za-z]+ )*[A-Za-z]+ <{0}>|{0}", email()),
        "hostname" => format!(r"(?=.{{1,253}}$){LABEL}(?:\.{LABEL})*"),
        "idn-hostname" => format!(r"{PLAIN_LABEL}(?:\.{PLAIN_LABEL}){{0,3}}"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&format["uuid".len()..], "[89ABab]")
        }
        "uri" | "iri" => uri(),
        "uri-reference" | "iri-reference" => format!("{}|{}", uri(), relative_reference()),
        "uri-template" => {
            r"(?:[A-Za-z0-9._~!$&()*+,;=:@/?#\-]|\{[+#./;?&]?\w+(?:,\w+)*\})*".to_owned()
        }
        "json-pointer" => JSON_POINTER.to_owned(),
        // Python's validator refuses a zero before another digit.
        "relative-json-pointer" => format!("(?:0|[1-9]+0?)(?:#|{JSON_POINTER})"),
        "regex" => regex(),
        "byte" | "base64" => base64("[A-Za-z0-9+/]"),
        _ => return None,
    };
    Some(format!("^(?:{pattern})$"))
}

/// See RFC 3339, appendix A.
fn duration() -> String {
    let number = "[0-9]{1,6}";
    let units = |large: char, middle: char, small: char| {
        let from_small = format!("{number}{small}");
        let from_middle = format!("{number}{middle}(?:{from_small})?");
        format!("(?:{number}{large}(?:{from_middle})?|{from_middle}|{from_small})")
    };
    let date = units('Y', 'M', 'D');
    let time = units('H', 'M', 'S');
    format!("P(?:{date}(?:T{time})?|T{time}|{number}W)")
}

fn email() -> String {
    let word = r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~\-]+";
    let label = "[A-Za-z0-9]+(?:-[A-Za-z0-9]+)*";
    format!(r"{word}(?:\.{word})*@(?:{label}\.)+[A-Za-z]{{2,63}}")
}

fn ipv4() -> String {
    format!(r"{OCTET}(?:\.{OCTET}){{3}}")
}

/// There are eight groups, or `::` and at most seven.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut forms = vec![format!("{group}(?::{group}){{7}}")];
    for before in 0..=7 {
        let start = match before {
            0 => String::new(),
            _ => format!("{group}(?::{group}){{{}}}", before - 1),
        };
        forms.push(match before {
            7 => format!("{start}::"),
            _ => format!("{start}::(?:{group}(?::{group}){{0,{}}})?", 6 - before),
        });
    }
    forms.join("|")
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

/// One character of a URI, where `extra` are allowed too.
fn uri_character(extra: &str) -> String {
    format!("(?:[{URI_SAFE}{extra}]|%{HEX}{{2}})")
}

fn query_and_fragment() -> String {
    let character = uri_character(":@/?");
    format!(r"(?:\?{character}*)?(?:#{character}*)?")
}

fn uri() -> String {
    let user = uri_character(":");
    let host = format!(r"(?:{}*|\[(?:{})\])", uri_character(""), ipv6());
    let segment = uri_character(":@");
    let path = uri_character(":@/");
    let with_host = format!("//(?:{user}*@)?{host}(?::[0-9]*)?(?:/{path}*)?");
    let ending = query_and_fragment();
    format!(r"[A-Za-z][A-Za-z0-9+.\-]*:(?:{with_host}|/?{segment}{path}*){ending}")
}

/// A colon in the first segment would end a scheme, and two slashes would start a host.
fn relative_reference() -> String {
    let first = uri_character("@");
    let path = uri_character(":@/");
    format!("/?(?:{first}+(?:/{path}*)?)?{}", query_and_fragment())
}

/// These are expressions with one level of groups.
fn regex() -> String {
    let escape = r"\\[dDwWsS.\\/()\[\]{}*+?^$|]";
    let class = r"\[\^?(?:a-z|A-Z|0-9|[A-Za-z0-9 _.,:/@#])+-?\]";
    let atom = format!(r"(?:[A-Za-z0-9 _.,:;/@#%=<>!'\-]|{escape}|{class})");
    let count = r"(?:[*+?]|\{[0-9]{1,2},?\}|\{[01],[1-9][0-9]?\})?";
    let group = format!(r"\((?:{atom}{count}|\|)*\)");
    format!(r"(?:(?:{atom}|{group}){count}|[|^$])*")
}

fn base64(digit: &str) -> String {
    format!("(?:{digit}{{4}})*(?:{digit}{{2}}==|{digit}{{3}}=)?")
}
