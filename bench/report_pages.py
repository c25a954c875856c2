"""Typesets the PDF reports that the document benchmark reads: headings, prose, a list and a table on each page."""

import random
import textwrap

PAGE_WIDTH, PAGE_HEIGHT = 612, 792
MARGIN = 72
LINE_CHARACTERS = 96
ROW_HEIGHT = 20
COLUMN_WIDTH = 117

TOWNS = ["Ashford", "Brighton", "Carlisle", "Dover", "Exeter", "Falmouth", "Grimsby", "Hastings", "Ipswich", "Kendal"]
SENTENCES = [
    "The depot in {town} handled {many} shipments this quarter, which is {few} percent more than a year ago.",
    "Most of the growth came from existing customers, who placed larger orders after the new catalogue appeared.",
    "Fuel remained our largest variable cost, although shorter routes made up for part of the rise in prices.",
    "A storm closed the coastal road for {few} days, and deliveries to {town} had to go by rail instead.",
    "We hired {few} drivers and two mechanics, all of whom finished their training before the busy season began.",
    "Complaints about damaged goods fell sharply once the packing line switched to moulded paper trays.",
    "The board has approved a second loading bay, and building work should start as soon as the permit arrives.",
    "An audit of the warehouse found {few} minor faults, none of which affected the safety of staff or visitors.",
    "Our contract with the regional hospital was renewed for three years on slightly better terms.",
    "Stock now turns over every {few} days, so less money is tied up on the shelves than at any time since we opened.",
    "The electric vans covered {many} miles without a breakdown, and drivers say that they prefer them in town.",
    "Late payments are still a concern, and the finance team will send reminders a week earlier from now on.",
]
ACTIONS = [
    "Replace the oldest forklift before winter.",
    "Agree on weekend opening hours with the staff.",
    "Ask three insurers for a new quotation.",
    "Move the paper archive to the upper floor.",
    "Test the backup generator once a month.",
]


class Page:
    """A page's drawing commands. It is filled from the top down."""

    def __init__(self) -> None:
        self.commands: list[str] = []
        self.baseline = PAGE_HEIGHT - MARGIN

    def put(self, text: str, left: int, size: int = 10, font: str = "Regular") -> None:
        self.commands.append(f"BT /{font} {size} Tf {left} {self.baseline} Td ({text}) Tj ET")

    def heading(self, text: str, size: int = 13) -> None:
        self.baseline -= 8
        self.put(text, MARGIN, size, "Bold")
        self.baseline -= size + 8

    def paragraph(self, text: str) -> None:
        for line in textwrap.wrap(text, LINE_CHARACTERS):
            self.put(line, MARGIN)
            self.baseline -= 14
        self.baseline -= 8

    def table(self, rows: list[list[str]]) -> None:
        self.baseline -= 6
        for index, row in enumerate(rows):
            for column, cell in enumerate(row):
                left = MARGIN + column * COLUMN_WIDTH
                self.commands.append(f"0.5 w {left} {self.baseline - 6} {COLUMN_WIDTH} {ROW_HEIGHT} re S")
                self.put(cell, left + 6, font="Regular" if index else "Bold")
            self.baseline -= ROW_HEIGHT
        self.baseline -= 10


def report_page(number: int) -> Page:
    """No sentence comes twice on a page, so the answer gains nothing by copying itself."""
    rng = random.Random(number)
    sentences = [
        sentence.format(town=rng.choice(TOWNS), many=f"{rng.randrange(2_000, 90_000):,}", few=rng.randrange(3, 20))
        for sentence in rng.sample(SENTENCES, len(SENTENCES))
    ]
    page = Page()
    page.heading(f"Quarterly Operations Report, Part {number}", size=18)
    page.heading("Summary")
    page.paragraph(" ".join(sentences[:4]))
    page.paragraph(" ".join(sentences[4:8]))
    page.heading("Results by depot")
    rows = [["Depot", "Orders", "Revenue", "Change"]]
    for town in rng.sample(TOWNS, 4):
        rows.append(
            [town, str(rng.randrange(100, 999)), f"{rng.randrange(10_000, 99_000):,}", f"{rng.uniform(1, 9):.1f}%"]
        )
    page.table(rows)
    page.heading("Outlook")
    page.paragraph(" ".join(sentences[8:]))
    page.heading("Next steps")
    for place, action in enumerate(rng.sample(ACTIONS, 3), 1):
        page.put(f"{place}. {action}", MARGIN + 12)
        page.baseline -= 16
    page.baseline = MARGIN // 2
    page.put(f"Page {number}", PAGE_WIDTH // 2 - 15, size=9)
    return page


def pdf_of(pages: list[Page]) -> bytes:
    """Its fonts are two of the standard ones, which need not be embedded."""
    fonts = "/Regular <</Type/Font/Subtype/Type1/BaseFont/Helvetica>> "
    fonts += "/Bold <</Type/Font/Subtype/Type1/BaseFont/Helvetica-Bold>>"
    # Objects are numbered from 1. After the first three come each page and then its content.
    page_objects = range(4, 4 + 2 * len(pages), 2)
    kids = " ".join(f"{number} 0 R" for number in page_objects)
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>",
        f"<</Font<<{fonts}>>>>",
    ]
    for page, page_object in zip(pages, page_objects, strict=True):
        content = "\n".join(page.commands)
        box = f"/MediaBox[0 0 {PAGE_WIDTH} {PAGE_HEIGHT}]"
        objects.append(f"<</Type/Page/Parent 2 0 R{box}/Resources 3 0 R/Contents {page_object + 1} 0 R>>")
        objects.append(f"<</Length {len(content)}>>\nstream\n{content}\nendstream")

    body = "%PDF-1.4\n"
    offsets = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, value in enumerate(objects, 1):
        offsets += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{value}\nendobj\n"
    trailer = f"trailer\n<</Size {len(objects) + 1}/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + offsets + trailer).encode("ascii")


def report(pages: int) -> bytes:
    """Returns a PDF whose pages all differ."""
    return pdf_of([report_page(number) for number in range(1, pages + 1)])
