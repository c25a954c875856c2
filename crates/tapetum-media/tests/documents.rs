//! Documents as a program that links the crate sees them. This one sets nothing up for its children.

use tapetum_media::{Document, Error, Medium, PdfOptions, Picture, Size};

/// Writes a PDF with a page for each string of instructions. The font /F is Helvetica.
fn pdf(page_entries: &str, pages: &[&str]) -> Vec<u8> {
    let numbers = (3..).step_by(2).take(pages.len());
    let kids: Vec<String> = numbers
        .clone()
        .map(|number| format!("{number} 0 R"))
        .collect();
    let mut file = format!(
        "%PDF-1.7\n1 0 obj\n<</Type/Catalog/Pages 2 0 R>>\nendobj\n\
         2 0 obj\n<</Type/Pages/Kids[{}]/Count {}>>\nendobj\n",
        kids.join(" "),
        pages.len()
    );
    for (number, instructions) in numbers.zip(pages) {
        let next = number + 1;
        file += &format!(
            "{number} 0 obj\n<</Type/Page{page_entries}/Contents {next} 0 R\
             /Resources<</Font<</F<</Subtype/Type1/BaseFont/Helvetica>>>>>>>>\nendobj\n\
             {next} 0 obj\n<</Length {}>>\nstream\n{instructions}\nendstream\nendobj\n",
            instructions.len()
        );
    }
    (file + "trailer\n<</Root 1 0 R>>\n%%EOF\n").into_bytes()
}

fn open(bytes: Vec<u8>) -> Document {
    match Medium::open(bytes, Picture::DEFAULT_MAX_PIXELS).unwrap() {
        Medium::Document(document) => document,
        other => panic!("{other:?} is no document"),
    }
}

fn at(dpi: f32) -> PdfOptions {
    PdfOptions {
        dpi: Some(dpi),
        ..PdfOptions::default()
    }
}

fn text_of(instructions: &str) -> Option<String> {
    let page = format!("BT /F 10 Tf 10 80 Td {instructions} ET");
    let document = open(pdf("/MediaBox[0 0 200 100]", &[&page]));
    document
        .page(1, &PdfOptions::default())
        .unwrap()
        .text_layer()
}

#[test]
fn the_text_layer_has_spaces_and_line_ends() {
    for (instructions, text) in [
        ("(Net  total) Tj 0 -12 Td (97.50) Tj", "Net total\n97.50"),
        ("[(A) 80 (W) -20 (E) -250 (inspiring)] TJ", "AWE inspiring"),
        (
            "(Qty) Tj 80 0 Td (Price ) Tj 0 -12 Td (2) Tj",
            "Qty Price\n2",
        ),
        ("80 0 Td (Price) Tj -80 0 Td (Qty) Tj", "Qty Price"),
        ("(m) Tj 4 Ts (2) Tj", "m2"),
        ("3 Tr (under a scan) Tj", "under a scan"),
        ("2 Tr (outlined) Tj 0.3 0 Td (outlined) Tj", "outlined"),
        ("(seen) Tj 500 0 Td (cropped) Tj", "seen"),
        (
            "0 1 -1 0 50 10 Tm (going up) Tj 0 -12 Td (too) Tj",
            "going up\ntoo",
        ),
        // In the standard encoding, this is the ligature fi.
        ("(\\256rst) Tj", "first"),
    ] {
        assert_eq!(text_of(instructions).as_deref(), Some(text));
    }
    assert_eq!(text_of(""), None);
}

#[test]
fn each_page_and_resolution_has_its_own_hash() {
    let file = pdf("/MediaBox[0 0 612 792]", &["", ""]);
    let hash = |number, dpi| open(file.clone()).page(number, &at(dpi)).unwrap().hash();
    assert_eq!(hash(1, 72.0), hash(1, 72.0));
    assert_ne!(hash(1, 72.0), hash(2, 72.0));
    assert_ne!(hash(1, 72.0), hash(1, 73.0));
}

#[test]
fn a_huge_page_is_scaled_unless_its_resolution_was_asked_for() {
    let letter = open(pdf("/MediaBox[0 0 612 792]", &[""]));
    assert_eq!(
        letter.page(1, &at(150.0)).unwrap().size(),
        Size::new(1275, 1650)
    );

    // This page is 200 by 50 inches.
    let banner = open(pdf("/MediaBox[0 0 7200 1800]/UserUnit 2", &[""]));
    let size = |options| banner.page(1, &options).map(|page| page.size());
    assert_eq!(size(PdfOptions::default()).unwrap(), Size::new(8192, 2048));
    assert_eq!(size(at(134.0)).unwrap(), Size::new(26_800, 6700));
    let message = size(at(135.0)).unwrap_err().to_string();
    assert!(message.contains("134 dpi or less"), "{message}");
}

#[test]
fn more_threads_than_children_each_get_their_own_page() -> Result<(), Error> {
    let greys: Vec<String> = (0..24)
        .map(|level| format!("{} g 0 0 9 9 re f", f64::from(level) / 255.0))
        .collect();
    let greys: Vec<&str> = greys.iter().map(String::as_str).collect();
    let pages = open(pdf("/MediaBox[0 0 9 9]", &greys)).pages(&PdfOptions::default())?;
    std::thread::scope(|scope| {
        for (page, level) in pages.iter().zip(0..) {
            scope.spawn(move || assert_eq!(page.decode().unwrap().values(), [level; 18 * 18 * 3]));
        }
    });
    Ok(())
}
