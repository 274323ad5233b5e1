# FastDeploy's wint4: one scale per channel and no search. Smaller, and three times worse in KL.
quantization: wint4
group_size: -1
symmetric: true
algorithm: rtn
