"""From a site's exports to the rows and the fields that a schema defines.

Whatever is made for a row follows from the rows of its own person alone, in every table.
"""
