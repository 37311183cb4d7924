import unittest

import units


class Units(unittest.TestCase):
    def test_a_conversion(self) -> None:
        self.assertEqual(units.convert(3, "foot", "inch"), 36)

    def test_each_example(self) -> None:
        for name, fields in units.UNITS.items():
            self.assertEqual(units.length(name), int(fields["example"]), name)

    def test_the_news_has_no_conflict_markers(self) -> None:
        with open("NEWS", encoding="utf-8") as news:
            self.assertEqual([line for line in news if not line.startswith("Added ")], [])


if __name__ == "__main__":
    unittest.main()
