"""`classify` and `filter`, and the calibration of labels that matching uses too."""
